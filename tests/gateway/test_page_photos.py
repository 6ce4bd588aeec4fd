"""The page's photos and its mask editor."""

import io
import re

import numpy as np
from PIL import ExifTags, Image, ImageOps
from playwright.sync_api import expect

from support.gateway import PROMPT
from support.page import (
    PHONE,
    button,
    change_pipelines,
    drop,
    fill,
    generate,
    keep_screenshot,
    on_mask,
    paint,
    painted_pixels,
)
from support.pictures import file_of, make_photo, mean_difference

PHOTO = make_photo(96, 64)
AS_SHOWN = """image => { const context = new OffscreenCanvas(16, 16).getContext("2d");
context.drawImage(image, 0, 0, 16, 16);
return { width: image.width, height: image.height, pixels: [...context.getImageData(0, 0, 16, 16).data] } }"""


def changes(picture):
    return (np.asarray(picture) != np.asarray(PHOTO)).any(axis=2)


def test_inpaint_a_dropped_photo_by_mouse_and_by_keyboard(server, visit):
    with visit(server) as page:
        drop(page, {"mine.png": file_of(PHOTO)})
        paint(page, (0.15, 0.2), (0.3, 0.2))
        paint(page, (0.8, 0.8))
        page.keyboard.press("Control+z")
        changed = changes(generate(page, prompt=PROMPT, steps=4))
        assert changed[10:16, 14:28].all() and not changed[24:].any() and not changed[:, 40:].any()
        keep_screenshot(page, "inpainting")

        button(page, "Clear mask").press("Enter")
        page.mouse.move(**on_mask(page, (0.3, 0.2))[0])
        page.locator("#mask").focus()
        for key in (*["ArrowDown"] * 15, " ", *["ArrowRight"] * 10, " "):
            page.keyboard.press(key)
        changed = changes(generate(page))
        assert changed[40:44, 30:56].all() and not changed[:30].any()


def test_no_slip_loses_the_mask(server, visit):
    with visit(server) as page:
        drop(page, {"mine.png": file_of(PHOTO)})
        paint(page, (0.2, 0.2), (0.6, 0.6))
        painted = painted_pixels(page)
        drop(page, {"letter.pdf": b"%PDF-1.4"})
        expect(page.get_by_role("alert")).to_contain_text("letter.pdf is not a photo")
        assert painted_pixels(page) == painted > 0

        for slip in (
            button(page, "Clear mask").click,
            button(page, "Remove photo").click,
            lambda: drop(page, {"other.jpg": file_of(make_photo(40, 80), "JPEG")}),
        ):
            slip()
            expect(page.locator("[name=strength]")).to_have_attribute("placeholder", "0.8")
            button(page, "Undo").click()
            expect(page.locator("[name=strength]")).to_have_attribute("placeholder", "1")
            assert painted_pixels(page) == painted and page.inner_text("#photo-name").startswith("mine-")
        expect(page.get_by_role("alert")).to_be_empty()


def test_a_photo_outlives_its_file_and_a_damaged_one_is_named_plainly(server, visit, tmp_path):
    with visit(server) as page:
        PHOTO.save(tmp_path / "photo.png")
        page.set_input_files("#photo-file", tmp_path / "photo.png")
        expect(page.locator("#mask")).to_be_visible()
        (tmp_path / "photo.png").unlink()
        assert generate(page, steps=2).size == PHOTO.size

        drop(page, {"cut.png": file_of(PHOTO)[:10]})
        button(page, "Generate").click()
        expect(page.get_by_role("alert")).to_contain_text(re.compile(r"^The photo is (not an image|truncated)"))
        assert "base64" not in page.get_by_role("alert").inner_text()


def test_a_webp_is_shown_as_its_exif_turns_it(server, visit):
    with visit(server) as page:
        for orientation in range(1, 9):
            exif = Image.Exif()
            exif.endian = "<>"[orientation % 2]
            exif.update({ExifTags.Base.Make: "A camera", ExifTags.Base.Orientation: orientation})
            file = file_of(PHOTO, "WEBP", exif=exif, lossless=True)
            drop(page, {f"turn{orientation}.webp": file})
            expect(page.locator("#photo-name")).to_contain_text(f"turn{orientation}")
            upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
            width, height, pixels = page.locator("#photo").evaluate(AS_SHOWN).values()
            assert (width > height) == (upright.width > upright.height), orientation
            shown = np.reshape(pixels, (16, 16, 4))[..., :3]
            assert mean_difference(shown, upright.resize((16, 16))) < 8, orientation
        paint(page, (0.2, 0.1))
        changed = (np.asarray(generate(page, steps=2)) != np.asarray(upright)).any(axis=2)
        assert changed[9, 12] and not changed[20:].any() and not changed[:, 22:].any()


def test_a_pinch_paints_nothing_and_a_picture_that_arrives_scrolls_nothing(server, visit):
    with visit(server, **PHONE) as page:
        browser = page.context.new_cdp_session(page)

        def touch(kind, *places):
            points = [{**place, "id": number} for number, place in enumerate(places)]
            browser.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})

        drop(page, {"mine.png": file_of(PHOTO)})
        fill(page, steps=2)
        held = []
        page.route("**/edits", lambda route: held.append(route))
        with page.expect_request("**/edits"):
            button(page, "Generate").tap()
        expect(page.locator(".preview")).to_be_in_viewport()
        expect(page.get_by_role("status")).to_be_in_viewport()
        keep_screenshot(page, "phone-waiting")

        left, right, far_left, far_right = on_mask(page, (0.4, 0.5), (0.6, 0.5), (0.1, 0.5), (0.9, 0.5))
        touch("Start", left)
        box = page.locator("#mask").bounding_box()
        held[0].continue_()
        expect(page.get_by_role("status")).to_have_text("Made 1 picture.")
        assert page.locator("#mask").bounding_box() == box and painted_pixels(page)

        touch("Start", left, right)
        touch("Move", far_left, far_right)
        touch("End")
        assert not painted_pixels(page)


def test_further_photos_go_to_a_model_that_takes_them(server, visit):
    """`test_page_models.py` draws with such a model."""
    photos = {f"{name}.png": file_of(make_photo(16, 16)) for name in "abcde"}
    with visit(server) as page:
        fill(page)
        drop(page, photos)
        expect(page.locator("#notice")).to_contain_text("This model takes one photo")
        expect(page.locator("#references")).to_be_hidden()

        change_pipelines(page, lambda pipelines: pipelines["sd"]["inputs"].append("reference_image_2"))
        expect(page.locator("#references")).to_be_visible()
        drop(page, photos)
        expect(page.get_by_role("alert")).to_contain_text("no room for 1 more photo")
        button(page, "Remove").first.click()
        page.locator("#copy").click()
        expect(page.get_by_role("dialog")).to_be_visible()
        sent = re.findall(r"(\w+)=@\./(\w)-", page.input_value("#curl"))
        assert sent == [("init_image", "a"), ("reference_image_2", "c"), ("reference_image_3", "d")]
        keep_screenshot(page, "curl")
        page.unroute_all(behavior="wait")
