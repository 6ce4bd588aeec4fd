"""The page, in headless Chromium. Screenshots go to the folder that SDTRITON_SCREENSHOTS names, if it is set."""

import re
from concurrent.futures import ThreadPoolExecutor

import psutil
from playwright.sync_api import expect

from sdtriton.client import Client
from sdtriton.export.demo.reading import see
from support.engines import STEP_SECONDS
from support.gateway import PROMPT, gateway_over
from support.load import MAX_WAIT, load_of, paused, stalled, start_job, wait_until
from support.page import (
    DESKTOP,
    PHONE,
    ask_for_status,
    button,
    change_pipelines,
    drop,
    fill,
    generate,
    keep_screenshot,
    run_as_curl,
)
from support.pictures import TOLERANCE, difference, file_of, make_photo

CUT_OFF = "box => box.scrollWidth > box.clientWidth"


def test_generate_and_copy_as_curl(server, visit, tmp_path):
    with visit(server) as page:
        expect(page.locator("#load")).to_contain_text("idle")
        assert see(generate(page, prompt=PROMPT, seed=2**63 - 1)) == ("red", "circle", "blue")
        expect(page.locator(".facts")).to_contain_text(f"sd · seed {2**63 - 1} · 64x64")

        hostile = "@<img src=x onerror=\"document.title='run'\"> $(touch run)\n`touch run` ; é"
        drop(page, {'it\'s "a";,$(touch run).png': file_of(make_photo(96, 64))})
        picture = generate(page, prompt=hostile, seed="", steps=4)
        assert page.locator(".prompt").first.text_content() == hostile
        assert page.locator("figure img").count() == 2 and page.title() == "sdtriton"

        again, info = run_as_curl(page.locator("figure").first, tmp_path)
        assert info["prompt"] == hostile and not (tmp_path / "run").exists()
        assert difference(again, picture) <= TOLERANCE
        keep_screenshot(page, "html-in-a-prompt")


def test_on_a_desktop_generate_and_the_limits_are_in_view(server, visit):
    with visit(server, **DESKTOP) as page:
        fill(page, seed=2**63)
        assert str(2**63 - 1) in page.locator("[name=seed]").evaluate("box => box.validationMessage")
        assert not page.locator("[name=seed]").evaluate(CUT_OFF)
        assert page.locator("[name=model]").bounding_box()["width"] > 350
        for limit in ("Up to 128x128", "1\u2013500", "up to 60 MB"):
            expect(page.get_by_text(limit).first).to_be_in_viewport()

        drop(page, {"portrait.png": file_of(make_photo(48, 96))})
        page.get_by_text("More settings").click()
        generate(page, seed=1, steps=2)
        page.locator("[name=prompt]").focus()
        for shown in (button(page, "Generate"), page.get_by_role("status"), page.locator("figure img")):
            expect(shown).to_be_in_viewport(ratio=0.99)
        keep_screenshot(page, "portrait")


def test_an_error_is_shown_and_a_phone_needs_no_sideways_scrolling(server, visit):
    with visit(server, **PHONE) as page:
        fill(page, seed=2**63 - 1, width=5000)
        assert not page.locator("[name=seed]").evaluate(CUT_OFF)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("The model can't draw that size. Up to 128x128")
        expect(page.get_by_role("alert")).to_be_in_viewport()
        keep_screenshot(page, "error")
        fill(page, width="")
        expect(page.get_by_role("alert")).to_be_empty()
        generate(page, prompt="long" * 40, steps=2)
        page.get_by_text("All settings").tap()
        button(page, "Edit").tap()
        page.locator("#mask").tap()
        expect(page.locator("[name=strength]")).to_have_attribute("placeholder", "1")
        expect(button(page, "Generate")).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        keep_screenshot(page, "phone")


def test_an_error_goes_when_the_server_is_back(server, visit):
    down = {"error": {"message": "Triton doesn't answer; it may be starting or restarting", "code": "unavailable"}}
    with visit(server) as page:
        fill(page, steps=2)
        page.route("**/v1/**", lambda route: route.fulfill(status=503, json=down))
        button(page, "Generate").click()
        for place in (page.get_by_role("alert"), page.locator("#load")):
            expect(place).to_have_text("The server doesn't answer; it may be starting or restarting")
        page.unroute("**/v1/**")
        ask_for_status(page)
        expect(page.get_by_role("alert")).to_be_empty()
        expect(page.get_by_role("status")).to_have_text("No picture was made.")


def test_no_other_model_stands_in_for_one_that_is_unloaded(server, visit):
    with visit(server) as page:
        page.select_option("[name=model]", "tiny")
        change_pipelines(page, lambda pipelines: pipelines.pop("tiny"))
        expect(page.get_by_role("alert")).to_contain_text("The model tiny is not loaded")
        button(page, "Generate").click()
        expect(page.locator("[name=model]:invalid")).to_have_value("tiny")
        expect(page.get_by_role("status")).to_be_empty()

        page.unroute_all(behavior="wait")
        ask_for_status(page)
        expect(page.get_by_role("alert")).to_be_empty()
        generate(page, steps=1)
        expect(page.locator(".facts")).to_contain_text("tiny · ")


def test_loras_are_picked_from_the_models_list(server, visit):
    """`test_page_models.py` draws with real ones."""
    with visit(server) as page:
        fill(page)
        expect(page.locator("#loras")).to_be_hidden()
        page.route("**/sd/loras", lambda route: route.fulfill(json={"data": [{"id": "ink"}, {"id": "oil"}]}))
        change_pipelines(page, lambda pipelines: pipelines["sd"].update(lora_rank=8))
        for name in ("oil", "ink", "oil"):
            page.select_option("#lora-choice", name)
        page.get_by_label("Scale of ink").fill("-0.5")
        page.locator("#copy").click()
        expect(page.locator("#curl")).to_have_value(re.compile("'loras=oil:1,ink:-0.5'"))
        page.keyboard.press("Escape")
        button(page, "Remove").first.click()
        page.locator("#copy").click()
        expect(page.locator("#curl")).to_have_value(re.compile("'loras=ink:-0.5'"))
        page.unroute_all(behavior="wait")


def test_the_key_is_asked_for_and_a_frozen_server_is_noticed(server, visit):
    with gateway_over("--url", server.url("grpc"), key="sesame") as keyed, visit(keyed) as page:
        for key, answer in (("barley", "wrong"), ("sesame", "idle")):
            button(page, "Generate").click()
            expect(page.get_by_role("alert")).to_contain_text("needs its key")
            page.get_by_label("needs its key").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator("#load")).to_contain_text(answer)
        expect(page.get_by_role("alert")).to_be_empty()
        assert generate(page, steps=2).size == (64, 64)
        stored = page.evaluate("import('./page/storage.js').then(storage => storage.loadAll()).then(JSON.stringify)")
        assert '"steps":"2"' in stored and "sesame" not in stored
        page.locator("#copy").click()
        expect(page.locator("#curl")).to_be_visible()
        assert "$SDTRITON_API_KEY" in page.input_value("#curl") and "sesame" not in page.input_value("#curl")

        page.clock.install()
        with paused(psutil.Process(keyed.process.pid)):
            ask_for_status(page)
            page.clock.run_for(8000)
            expect(page.locator("#load")).to_contain_text("doesn't answer")
        ask_for_status(page)
        expect(page.locator("#load")).to_contain_text("idle")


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
        page.context.route("**/*", forward)
        page.goto(f"{server.gateway}/sd", wait_until="commit")
        assert generate(page, prompt=PROMPT, steps=2).size == (64, 64)
        with page.expect_popup() as opening:
            page.get_by_role("link", name="API").click()
        assert page.url == f"{server.gateway}/sd/"
        docs = opening.value
        docs.get_by_text("/health/live").click()
        docs.get_by_role("button", name="Try it out").click()
        with docs.expect_response("**/health/live") as answer:
            docs.get_by_role("button", name="Execute").click()
        assert answer.value.json() == {"live": True}


def test_queue_position_progress_previews_and_cancel(roomy, visit):
    with visit(roomy) as page, Client(roomy.url("grpc")) as client, ThreadPoolExecutor() as pool:
        cancels, status = load_of(client)["requests"]["cancelled"], page.get_by_role("status")
        with stalled(roomy):
            start_job(pool, client, "before-the-page", 4, "queued denoising")
            fill(page, steps=60, width=32, height=32)
            page.keyboard.press("Control+Enter")
            expect(status).to_contain_text("Queued behind 1 request")
            expect(page.locator("#load")).to_contain_text("2 requests in the queue")
            keep_screenshot(page, "queued")
        expect(status).to_contain_text("Step")
        expect(page.locator(".preview img[src]")).to_be_visible()
        with stalled(roomy):
            expect(page.locator(".preview img")).not_to_have_js_property("naturalWidth", 0)
            assert page.locator(".preview img").bounding_box()["width"] > 200
            keep_screenshot(page, "preview")
            page.get_by_role("button", name="Cancel").click()
            expect(status).to_have_text("Cancelled.")
            wait_until(lambda: not load_of(client)["queued"])
        wait_until(lambda: load_of(client)["requests"]["cancelled"] == cancels + 1)
        assert page.locator("figure, .preview").count() == 0


def test_the_time_left_counts_the_images_that_wait_for_room(paced, visit):
    """The server admits about two of them at a time, and reports on no others."""
    with visit(paced) as page:
        fill(page, steps=40, width=32, height=32, n=10)
        button(page, "Generate").click()
        expect(page.get_by_role("status")).to_contain_text(re.compile(r"[1-9] of 10 done. Step"))
        done, seconds = re.search(r"(\d) of 10.* (\d+) s left", page.get_by_role("status").inner_text()).groups()
        button(page, "Cancel").click()
        # The paced engine can't be faster than this.
        least = (9 - int(done)) * 40 * STEP_SECONDS
        assert int(seconds) > 0.7 * least > MAX_WAIT
