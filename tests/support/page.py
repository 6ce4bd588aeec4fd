"""Uses the web page as a person does."""

import io
import json
import os
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect

from .load import open_url
from .programs import run

expect.set_options(timeout=60_000)
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True, "color_scheme": "dark"}
DESKTOP = {"viewport": {"width": 1280, "height": 800}}


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def fill(page, **fields):
    expect(page.locator("[name=model] option").first).to_be_attached()
    for name, value in fields.items():
        page.fill(f"[name={name}]", str(value))


def generate(page, **fields):
    """Returns the new picture."""
    fill(page, **fields)
    count = page.locator("figure").count()
    button(page, "Generate").click()
    expect(page.locator("figure")).to_have_count(count + 1)
    expect(page.get_by_role("status")).to_have_text("Made 1 picture.")
    return Image.open(io.BytesIO(saved_file(page)))


def download(link):
    with link.page.expect_download() as saving:
        link.click()
    return saving.value


def saved_file(page):
    """The newest picture's file."""
    return download(page.get_by_role("link", name="Save", exact=True).first).path().read_bytes()


def run_as_curl(card, folder):
    """Saves the card's inputs in the folder, and runs its command there. Returns the picture and its `info`."""
    button(card, "Copy as curl").click()
    box = card.page.get_by_role("dialog")
    for file in map(download, box.get_by_role("link").all()):
        file.save_as(folder / file.suggested_filename)
    [picture] = json.loads(run("sh", "-c", box.get_by_role("textbox").input_value(), cwd=folder))["data"]
    button(box, "Close").click()
    return Image.open(io.BytesIO(open_url(picture["url"]).read())), picture["info"]


def drop(page, files, target="#drop"):
    """`files` has each one's content, by its name."""
    dropped = page.evaluate_handle(
        """files => { const data = new DataTransfer();
        for (const [name, bytes] of files) data.items.add(new File([new Uint8Array(bytes)], name)); return data }""",
        [[name, list(content)] for name, content in files.items()],
    )
    page.dispatch_event(target, "drop", {"dataTransfer": dropped})


def on_mask(page, *points):
    """Converts fractions of the photo's width and height to places in the window."""
    page.locator("#mask").scroll_into_view_if_needed()
    box = page.locator("#mask").bounding_box()
    return [{"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]} for x, y in points]


def paint(page, *points):
    places = on_mask(page, *points)
    page.mouse.move(**places[0])
    page.mouse.down()
    page.mouse.move(**places[-1])
    page.mouse.up()


def painted_pixels(page):
    return page.locator("#mask").evaluate(
        """mask => { const { data } = mask.getContext("2d").getImageData(0, 0, mask.width, mask.height);
        return new Uint32Array(data.buffer).filter(Boolean).length }"""
    )


def change_pipelines(page, change):
    """From now on, `change` edits the descriptions that the page is sent. It then has the page ask for them."""

    def answer(route):
        status = route.fetch().json()
        change(status["replicas"][0]["pipelines"])
        route.fulfill(json=status)

    page.unroute("**/v1/status")
    page.route("**/v1/status", answer)
    ask_for_status(page)


def ask_for_status(page):
    """As the page does every two seconds, but now: it also asks when the user comes back to its tab."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def keep_screenshot(page, name):
    if folder := os.environ.get("SDTRITON_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))
