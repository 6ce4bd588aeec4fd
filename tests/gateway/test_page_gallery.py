"""The page's gallery, and making a picture again from its card or its file."""

import json
import re

import pytest
from PIL.PngImagePlugin import PngInfo
from playwright.sync_api import expect

from sdtriton.client.image_encoding import png_with_settings
from support.gateway import PROMPT
from support.page import button, drop, fill, generate, keep_screenshot, paint, run_as_curl, saved_file
from support.pictures import TOLERANCE, difference, file_of, make_photo

# A Number would round it.
BIG_SEED = 2**62 + 1


def test_each_card_keeps_its_own_inputs_across_a_reload(server, visit, tmp_path):
    with visit(server) as page:
        drop(page, {"photo.png": file_of(make_photo(96, 64))})
        paint(page, (0.2, 0.2), (0.4, 0.2))
        first = generate(page, prompt=PROMPT, negative_prompt="<b>green</b>", steps=3, seed=BIG_SEED)
        button(page, "Edit").click()
        expect(page.locator("#photo-name")).to_contain_text("picture-")
        paint(page, (0.7, 0.7))
        second = generate(page, seed="")

        page.reload()
        cards = page.locator("figure")
        expect(cards).to_have_count(2)
        for card, picture in zip(cards.all(), (second, first), strict=True):
            assert difference(run_as_curl(card, tmp_path)[0], picture) <= TOLERANCE
        assert len(list(tmp_path.iterdir())) == 4
        expect(cards.last.get_by_role("link")).to_have_text(["Save", "Save photo", "Save mask"])
        cards.last.get_by_text("All settings").click()
        names, values = (cards.last.locator(tag).all_inner_texts() for tag in ("dt", "dd"))
        expected = {"model": "sd", "seed": str(BIG_SEED), "negative prompt": "<b>green</b>", "guidance scale": "7.5"}
        assert expected.items() <= dict(zip(names, values, strict=True)).items()
        keep_screenshot(page, "cards")

        button(cards.last, "Use settings").click()
        assert difference(generate(page), first) <= TOLERANCE

        page.once("dialog", lambda question: question.accept())
        button(cards.first, "Delete").click()
        expect(cards).to_have_count(2)
        page.reload()
        expect(cards).to_have_count(2)


def test_a_dropped_picture_brings_back_its_settings(server, visit):
    with visit(server) as page:
        page.check("[name=hires]")
        page.get_by_text("More settings").click()
        page.select_option("[name=scheduler]", "euler")
        size = {"width": 128, "height": 120, "first_pass_width": 48, "first_pass_height": 40}
        picture = generate(page, prompt="a red\ncircle é", seed=BIG_SEED, steps=3, hires_strength=0.9, **size)
        file = saved_file(page)

        page.reload()
        page.select_option("[name=model]", "tiny")
        fill(page, negative_prompt="red", n=2)
        drop(page, {"photo.png": file_of(make_photo(96, 64))})
        drop(page, {"ours.png": file})
        expect(page.locator("#notice")).to_contain_text("settings are back")
        expect(page.locator("[name=hires]")).to_be_checked()
        keep_screenshot(page, "restored")
        assert difference(generate(page), picture) <= TOLERANCE
        expect(page.locator(".warnings").first).to_be_empty()

        page.set_input_files("#photo-file", {"name": "ours.png", "mimeType": "image/png", "buffer": file})
        expect(page.locator("#mask")).to_be_visible()
        button(page, "Use them instead").click()
        expect(page.locator("#mask")).to_be_hidden()
        button(page, "Edit it as a photo").click()
        expect(page.locator("#mask")).to_be_visible()


def test_the_pictures_of_ops_query_and_the_webui_api_are_ours_too(server, client, visit):
    def png_with(**texts):
        chunks = PngInfo()
        for name, text in texts.items():
            chunks.add_text(name, text)
        return file_of(result.image, pnginfo=chunks)

    result = client.generate(PROMPT, seed=BIG_SEED, steps=2, guidance_scale=3.3)
    with visit(server) as page:
        fill(page)
        drop(page, {"a.png": png_with_settings(result.data, result.settings)}, "body")
        expect(page.locator("#notice")).to_contain_text("It names no model")
        assert difference(generate(page), result.image) <= TOLERANCE

        settings = json.dumps({**result.info, "model": "elsewhere", "strength": 0.5})
        drop(page, {"b.png": png_with(parameters="{a|b} circle\nSteps: 2", sdtriton=settings)})
        expect(page.locator("#notice")).to_contain_text("needs the photo")
        expect(page.get_by_role("alert")).to_contain_text("The model elsewhere is not loaded")

        drop(page, {"theirs.png": png_with(parameters='{"prompt": "another program", "seed": 1}')})
        expect(page.locator("#photo-name")).to_contain_text("theirs")
        expect(page.locator("[name=prompt]")).to_have_value(PROMPT)


def test_a_picture_beyond_the_limit_is_marked(server, visit):
    with visit(server) as page:
        expect(page.locator("#gallery-note")).to_contain_text("newest 100 pictures")
        generate(page, prompt="the oldest", steps=1)
        page.evaluate(
            """async () => { const storage = await import("./page/storage.js"), [old] = await storage.loadAll();
            await Promise.all([...Array(99).keys()].map(number => storage.add({ ...old, id: old.id + number }))) }"""
        )
        generate(page, prompt="the newest")
        expect(page.locator(".loss")).to_have_text(["", re.compile("gone after a reload, since only the newest 100")])
        page.reload()
        expect(page.locator("figure")).to_have_count(100)
        expect(page.locator(".prompt").first).to_have_text("the newest")


@pytest.mark.parametrize("trouble", ["full", "blocked"])
def test_a_picture_that_the_browser_cannot_keep_is_marked(server, visit, trouble):
    with visit(server, "/health/live") as page:
        if trouble == "full":
            quota = {"origin": server.gateway, "quotaSize": 1}
            page.context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", quota)
        else:
            page.add_init_script(
                """for (const name of ["indexedDB", "sessionStorage"])
                Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError") } })"""
            )
        page.goto(server.gateway)
        assert generate(page, steps=1).size == (64, 64)
        expect(page.locator(".loss")).to_contain_text("storage is full or blocked")
        page.once("dialog", lambda question: question.accept())
        button(page, "Delete").click()
        expect(page.locator("figure")).to_have_count(0)
