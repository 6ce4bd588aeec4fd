"""The page, in headless Chromium. Screenshots go to the folder that SDTRITON_SCREENSHOTS names, if it is set."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from sdtriton.client import Client
from sdtriton.export.demo.reading import see
from support.gateway import PROMPT, gateway_over
from support.load import load_of, open_url, stalled, start_job, wait_until
from support.page import generate, keep_screenshot
from support.pictures import TOLERANCE, difference, file_of, make_photo
from support.programs import run

PHOTO = make_photo(96, 64)


def changes(picture):
    return (np.asarray(picture) != np.asarray(PHOTO)).any(axis=2)


def test_generate_and_copy_as_curl(server, visit, tmp_path):
    with visit(server) as page:
        expect(page.locator("#load")).to_contain_text("idle")
        assert see(generate(page, prompt=PROMPT, seed=2**63 - 1)) == ("red", "circle", "blue")
        expect(page.locator(".facts")).to_contain_text(f"seed {2**63 - 1} · 64x64")

        hostile = "@<img src=x onerror=\"document.title='run'\"> $(touch run) `touch run` ; é"
        name = 'it\'s "a";,$(photo).png'
        PHOTO.save(tmp_path / name)
        page.set_input_files("#photo-file", tmp_path / name)
        picture = generate(page, prompt=hostile, seed="", steps=4)
        assert page.locator(".prompt").first.text_content() == hostile
        assert page.locator("figure img").count() == 2 and page.title() == "sdtriton"

        page.locator("figure").first.get_by_role("button", name="Copy as curl").click()
        expect(page.locator("#curl-note")).to_contain_text(name)
        [again] = json.loads(run("sh", "-c", page.input_value("#curl"), cwd=tmp_path))["data"]
        assert again["info"]["prompt"] == hostile and not (tmp_path / "run").exists()
        assert difference(Image.open(io.BytesIO(open_url(again["url"]).read())), picture) <= TOLERANCE
        keep_screenshot(page, "html-in-a-prompt")


def test_inpaint_a_dropped_photo_by_mouse_and_by_keyboard(server, visit):
    with visit(server) as page:
        dropped = page.evaluate_handle(
            """bytes => { const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], "mine.png", {type: "image/png"})); return data }""",
            list(file_of(PHOTO)),
        )
        page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
        expect(page.locator("#mask")).to_have_attribute("width", "1024")
        box = page.locator("#mask").bounding_box()
        page.mouse.move(box["x"] + 0.15 * box["width"], box["y"] + 0.2 * box["height"])
        page.mouse.down()
        page.mouse.move(box["x"] + 0.3 * box["width"], box["y"] + 0.2 * box["height"])
        page.mouse.up()
        changed = changes(generate(page, prompt=PROMPT, steps=4))
        assert changed[10:16, 14:28].all() and not changed[24:].any() and not changed[:, 40:].any()
        keep_screenshot(page, "inpainting")

        page.get_by_role("button", name="Clear mask").press("Enter")
        page.locator("#mask").focus()
        for key in (*["ArrowDown"] * 15, " ", *["ArrowRight"] * 10, " "):
            page.keyboard.press(key)
        changed = changes(generate(page))
        assert changed[40:44, 30:56].all() and not changed[:30].any()


def test_an_error_is_shown_and_a_phone_needs_no_sideways_scrolling(server, visit):
    phone = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True, "color_scheme": "dark"}
    with visit(server, **phone) as page:
        page.fill("[name=width]", "5000")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("These sizes fit")
        keep_screenshot(page, "error")
        generate(page, prompt="long" * 40, width="", steps=2)
        expect(page.get_by_role("alert")).to_be_empty()
        page.get_by_role("button", name="Edit").tap()
        page.locator("#mask").tap()
        expect(page.locator("[name=strength]")).to_have_attribute("placeholder", "1")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        keep_screenshot(page, "phone")


def test_the_key_is_asked_for(server, visit):
    with gateway_over("--url", server.url("grpc"), key="sesame") as keyed, visit(keyed) as page:
        for key, answer in (("barley", "wrong"), ("sesame", "idle")):
            page.get_by_label("needs its key").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator("#load")).to_contain_text(answer)
        assert generate(page, steps=2).size == (64, 64)
        page.locator("#copy").click()
        expect(page.locator("#curl")).to_be_visible()
        assert "$SDTRITON_API_KEY" in page.input_value("#curl") and "sesame" not in page.input_value("#curl")


def test_the_openapi_page_needs_no_other_site(server, visit):
    with visit(server, "/docs") as page:
        page.get_by_text("/v1/images/edits").click()
        expect(page.get_by_text("multipart/form-data").first).to_be_attached()
        keep_screenshot(page, "openapi")


def test_both_pages_work_under_a_proxys_prefix(server, visit):
    def forward(route):
        """As a proxy that strips its prefix, tells the gateway nothing, and serves nothing else."""
        path = route.request.url.removeprefix(server.gateway)
        if path.split("/")[1] != "sd":
            return route.abort()
        route.continue_(url=server.gateway + (path.removeprefix("/sd") or "/"))

    with visit(server, "/health/live") as page:
        page.route("**/*", forward)
        page.goto(f"{server.gateway}/sd", wait_until="commit")
        assert generate(page, prompt=PROMPT, steps=2).size == (64, 64)
        page.get_by_role("link", name="API").click()
        page.get_by_text("/health/live").click()
        page.get_by_role("button", name="Try it out").click()
        with page.expect_response("**/health/live") as answer:
            page.get_by_role("button", name="Execute").click()
        assert answer.value.json() == {"live": True}


def test_queue_position_progress_and_cancel(roomy, visit):
    with visit(roomy) as page, Client(roomy.url("grpc")) as client, ThreadPoolExecutor() as pool:
        cancels, status = load_of(client)["requests"]["cancelled"], page.get_by_role("status")
        with stalled(roomy):
            start_job(pool, client, "before-the-page", 4, "queued denoising")
            for name, value in {"steps": "60", "width": "32", "height": "32"}.items():
                page.fill(f"[name={name}]", value)
            page.keyboard.press("Control+Enter")
            expect(status).to_contain_text("Queued behind 1 request")
            expect(page.locator("#load")).to_contain_text("2 requests in the queue")
            keep_screenshot(page, "queued")
        expect(status).to_contain_text("Step")
        with stalled(roomy):
            page.get_by_role("button", name="Cancel").click()
            expect(status).to_have_text("Cancelled.")
            wait_until(lambda: not load_of(client)["queued"])
        wait_until(lambda: load_of(client)["requests"]["cancelled"] == cancels + 1)
        assert page.locator("figure").count() == 0
