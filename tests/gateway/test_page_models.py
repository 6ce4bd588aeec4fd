"""The page with a model that takes LoRAs and several photos."""

import diffusers
import pytest
from playwright.sync_api import expect

from sdtriton.client import Client
from support.commands import ops, serving
from support.page import DESKTOP, button, drop, fill, generate, keep_screenshot, run_as_curl, saved_file
from support.pictures import TOLERANCE, difference, file_of
from support.tiny_transformers import OTHER_PHOTOS, PHOTO, tiny_transformer, write_peft_lora

pytestmark = pytest.mark.slow
# This model's text encoder tells one kind of line break from another.
REQUEST = {"prompt": "a red\ncircle", "seed": 1, "steps": 2}


@pytest.fixture(scope="module")
def klein(made_once, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("klein"), tiny_transformer("klein", made_once)
    repository = ("--repository", folder / "models")
    ops("export", "--model", model, "--target", "cpu", "--engine", "torch", "--lora-rank", 8, *repository)
    write_peft_lora(diffusers.DiffusionPipeline.from_pretrained(model), folder / "ink.safetensors")
    ops("lora", "add", folder / "ink.safetensors", "--as", "ink", *repository)
    with serving(folder / "models") as running:
        yield running


def test_a_lora_and_several_photos(klein, visit, tmp_path):
    with visit(klein, **DESKTOP) as page, Client(klein.url("grpc")) as client:
        page.select_option("#lora-choice", "ink")
        page.get_by_label("Scale of ink").fill("0.7")
        plain = generate(page, **REQUEST)
        assert difference(plain, client.generate(**REQUEST, loras="ink:0.7").image) <= TOLERANCE
        file = saved_file(page)

        drop(page, {"first.png": file_of(PHOTO), "second.png": file_of(OTHER_PHOTOS[0])})
        expect(page.locator("#references")).to_be_visible()
        drop(page, {"third.png": file_of(OTHER_PHOTOS[1])}, "#references")
        edit = generate(page)
        photos = {"init_image": PHOTO, "reference_image_2": OTHER_PHOTOS[0], "reference_image_3": OTHER_PHOTOS[1]}
        assert difference(edit, client.generate(**REQUEST, loras="ink:0.7", **photos).image) <= TOLERANCE
        page.get_by_label("Scale of ink").scroll_into_view_if_needed()
        keep_screenshot(page, "loras-and-photos")

        page.reload()
        fill(page)
        assert difference(run_as_curl(page.locator("figure").first, tmp_path)[0], edit) <= TOLERANCE
        button(page, "Use settings").first.click()
        assert difference(generate(page), edit) <= TOLERANCE
        page.reload()
        drop(page, {"plain.png": file})
        expect(page.get_by_label("Scale of ink")).to_have_value("0.7")
        assert difference(generate(page), plain) <= TOLERANCE
