"""Uses the web page as a person does."""

import io
import os
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect

expect.set_options(timeout=60_000)


def generate(page, **fields):
    """Returns the new picture."""
    count = page.locator("figure").count()
    expect(page.locator("[name=model] option").first).to_be_attached()
    for name, value in fields.items():
        page.fill(f"[name={name}]", str(value))
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("figure")).to_have_count(count + 1)
    expect(page.get_by_role("status")).to_have_text("Made 1 picture.")
    with page.expect_download() as saving:
        page.get_by_role("link", name="Save").first.click()
    return Image.open(io.BytesIO(saving.value.path().read_bytes()))


def keep_screenshot(page, name):
    if folder := os.environ.get("SDTRITON_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)
