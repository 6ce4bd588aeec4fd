"""WebUI's API on real Triton: the `webuiapi` package, each app's own sequence of calls, and who is affected by what."""

import base64
import io
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx2
import numpy as np
import pytest
import webuiapi
from PIL import Image, ImageOps
from sd_parsers import ParserManager

from sdtriton.client import Client
from support.gateway import PROMPT, half_sent, http
from support.jobs import gateway_here
from support.load import stalled, wait_until
from support.pictures import TOLERANCE, difference, make_mask, make_photo, mean_difference

V1 = "/sdapi/v1"
QUICK = {"prompt": PROMPT, "steps": 2, "width": 32, "height": 32, "sampler_name": "Euler"}
SILLYTAVERN = {
    "prompt": f"best quality, absurdres, aesthetic, {PROMPT}",
    "negative_prompt": "lowres, bad anatomy, bad hands, text, error",
    "sampler_name": "DDIM",
    "scheduler": "normal",
    "steps": 20,
    "cfg_scale": 7,
    "width": 512,
    "height": 512,
    "clip_skip": 1,
    "restore_faces": False,
    "enable_hr": False,
    "hr_upscaler": "Latent",
    "hr_scale": 1,
    "hr_additional_modules": [],
    "hr_second_pass_steps": 0,
    "denoising_strength": 0.7,
    "save_images": True,
    "send_images": True,
    "do_not_save_grid": False,
    "do_not_save_samples": False,
    "override_settings_restore_afterwards": True,
    "override_settings": {"CLIP_stop_at_last_layers": 1},
    "url": "http://localhost:8080",
}


@pytest.fixture
def here(server, tmp_path):
    """A gateway of the test's own, since a model switch outlasts the test."""
    with gateway_here(server.url("grpc"), tmp_path) as gateway:
        yield gateway


@pytest.fixture
def webui(server):
    return connect(server)


def connect(server, **options):
    address = urlsplit(server.gateway)
    return webuiapi.WebUIApi(address.hostname, address.port, **options)


def decode(text):
    return Image.open(io.BytesIO(base64.b64decode(text, validate=True)), formats=["PNG"])


def info_of(response):
    assert response.status_code == 200, response.text
    return json.loads(response.json()["info"])


def detail_of(response, status):
    assert response.status_code == status, response.text
    assert response.json().keys() == {"error", "detail", "body", "errors", "request_id"}
    return response.json()["detail"]


def test_webuiapi_generates_with_its_defaults(webui):
    result = webui.txt2img(prompt=PROMPT, steps=3)
    assert result.image.size == (512, 512) and result.info["sampler_name"] == "Euler a"
    assert result.info["warnings"] == ["the picture was drawn at 128x128, the pipeline's limit, and enlarged"]
    assert webui.util_get_current_model() == "sd" and webui.util_get_model_names() == ["sd", "tiny"]
    assert webui.get_loras() == [] and webui.get_scripts() == {"txt2img": [], "img2img": []}


def test_each_picture_is_the_pipelines_own_and_carries_its_settings(webui, client):
    prompt = "a (red:1.3) circle,\non a blue 背景"
    fields = {**QUICK, "prompt": prompt, "negative_prompt": "green", "sampler_name": "DPM++ 2M", "cfg_scale": 5.5}
    result = webui.txt2img(**fields, seed=3088633670041979, batch_size=2, n_iter=2)
    assert result.info["all_seeds"] == [3088633670041979 + index for index in range(4)]
    last = result.images[3]
    settings = {"steps": 2, "width": 32, "height": 32, "guidance_scale": 5.5, "scheduler": "dpmpp_2m_karras"}
    alone = client.generate(prompt, negative_prompt="green", prompt_syntax="a1111", seed=3088633670041982, **settings)
    assert difference(last, alone.image) <= TOLERANCE
    assert json.loads(last.info["sdtriton"]) == {**alone.settings, "model": "sd"}

    read = ParserManager().parse(last)
    assert (read.full_prompt, read.full_negative_prompt) == (prompt, "green")
    assert (read.samplers[0].name, read.samplers[0].parameters["seed"]) == ("DPM++ 2M", "3088633670041982")
    again = webui.png_info(last)
    assert again.info == last.info["parameters"] == result.info["infotexts"][3]
    assert again.parameters.items() >= {"Prompt": prompt, "Schedule type": "Karras", "Size-1": "32"}.items()


def test_every_listed_sampler_runs(webui):
    names = webui.util_get_sampler_names()
    assert len(names) == 9
    assert [webui.txt2img(**{**QUICK, "sampler_name": name}).info["sampler_name"] for name in names] == names


def test_two_passes(webui, client):
    result = webui.txt2img(**QUICK, seed=1, enable_hr=True, hr_second_pass_steps=3)
    first_pass = {"first_pass_width": 32, "first_pass_height": 32, "steps": 2}
    second_pass = {"width": 64, "height": 64, "hires_strength": 0.7, "hires_steps": 3, "hires_upscaler": "latent"}
    same = client.generate(PROMPT, seed=1, scheduler="euler", guidance_scale=7, hires=1, **first_pass, **second_pass)
    assert difference(result.image, same.image) <= TOLERANCE
    assert "Size: 32x32" in result.info["infotexts"][0] and "Hires resize: 64x64" in result.info["infotexts"][0]
    cut_short = webui.txt2img(**QUICK, enable_hr=True, hr_second_pass_steps=9, denoising_strength=0.01)
    assert cut_short.info["warnings"] == ["hr_second_pass_steps was 5, the most at this denoising_strength"]


def test_webuiapi_edits(webui, client):
    photo = make_photo(96, 48)
    assert webui.img2img([photo], prompt=PROMPT, steps=2).image.size == (512, 512)
    result = webui.img2img([photo], **QUICK, seed=1, resize_mode=1)
    settings = {"steps": 2, "width": 32, "height": 32, "scheduler": "euler", "guidance_scale": 7, "strength": 0.75}
    same = client.generate(PROMPT, init_image=photo, seed=1, resize_mode="crop", **settings)
    assert difference(result.image, same.image) <= TOLERANCE and result.info["warnings"] == []


@pytest.mark.parametrize(
    "fields", [{}, {"inpaint_full_res": False, "width": 100, "height": 75, "inpainting_mask_invert": 1}]
)
def test_webuiapi_inpaints(webui, fields):
    photo, mask = make_photo(100, 75), make_mask(100, 75)
    result = webui.img2img([photo], mask_image=mask, prompt=PROMPT, steps=3, seed=1, **fields)
    inside = np.asarray(ImageOps.invert(mask) if fields else mask) > 0
    before, after = np.asarray(photo), np.asarray(result.image)
    assert difference(before[~inside], after[~inside]) == 0 and mean_difference(before[inside], after[inside]) > 15
    assert "Mask blur: 4" in result.image.info["parameters"]


def test_open_webuis_calls(here):
    with http(here, headers={"Authorization": "Basic"}) as api:
        options = api.get(f"{V1}/options").json()
        models = {model["title"]: model["model_name"] for model in api.get(f"{V1}/sd-models").json()}
        assert options["sd_model_checkpoint"] == "sd" and models == {"sd": "sd", "tiny": "tiny"}
        changed = {**options, "sd_model_checkpoint": "tiny"}
        assert api.post(f"{V1}/options", json=changed).status_code == 200
        assert api.get(f"{V1}/options", headers={"Authorization": ""}).json() == changed
        body = {"prompt": PROMPT, "batch_size": 1, "width": 512, "height": 512, "steps": 0}
        response = api.post(f"{V1}/txt2img", json=body)
    assert [decode(image).size for image in response.json()["images"]] == [(512, 512)]
    assert (info_of(response)["sd_model_name"], info_of(response)["steps"]) == ("tiny", 30)
    # Its HTTP library leaves the space after `Basic` in, which this one refuses to send.
    with half_sent(here.gateway, {"Authorization": "Basic "}, path=f"{V1}/interrupt") as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 200")


def test_sillytaverns_calls(here, caplog):
    caplog.set_level(logging.DEBUG, "sdtriton")
    secret = here.add_key("tavern").secret
    with http(here, auth=("anna", secret)) as api:
        assert "forge_preset" not in api.get(f"{V1}/options").json()
        routes = ("samplers", "schedulers", "upscalers", "latent-upscale-modes")
        names = {route: [item["name"] for item in api.get(f"{V1}/{route}").json()] for route in routes}
        assert "DDIM" in names["samplers"] and "karras" in names["schedulers"]
        assert names["upscalers"] + names["latent-upscale-modes"] == ["None", "Lanczos", "Latent"]
        assert api.get(f"{V1}/sd-vae").json() == []
        title = api.get(f"{V1}/sd-models").json()[0]["title"]
        assert api.post(f"{V1}/options", json={"sd_model_checkpoint": title}).status_code == 200
        progress = api.get(f"{V1}/progress").json()
        assert progress["progress"] == progress["state"]["job_count"] == 0

        body = {**SILLYTAVERN, "auth": f"anna:{secret}"}
        response = api.post(f"{V1}/txt2img", json=body)
        refused = api.post(
            f"{V1}/txt2img", json={**body, "alwayson_scripts": {"ADetailer": {"args": [True, True, {}]}}}
        )
        invalid = api.post(f"{V1}/txt2img", json={**body, "steps": "many"})
        assert api.post(f"{V1}/interrupt").status_code == 200
    image = decode(response.json()["images"][0])
    assert image.size == (512, 512) and info_of(response)["sampler_name"] == "DDIM"
    assert "ADetailer" in detail_of(refused, 422) and detail_of(invalid, 422).startswith("steps")
    logged = str([vars(record) for record in caplog.records])
    assert "txt2img" in logged and secret not in response.text + refused.text + invalid.text + str(image.info) + logged


@pytest.mark.parametrize("older", [{}, {"sampler_index": "DPM++ 2M Karras"}])
def test_librechats_call(api, older):
    body = {"prompt": PROMPT, "negative_prompt": "blurry", "steps": 22, "cfg_scale": 4.5, "width": 1024, "height": 1024}
    response = api.post(f"{V1}/txt2img", json=body | older)
    info = info_of(response)
    assert decode(response.json()["images"][0]).size == (info["width"], info["height"]) == (1024, 1024)
    summary = info["infotexts"][0].split("\n")[-1]
    assert summary.startswith(f"Steps: 22, Sampler: {'DPM++ 2M' if older else 'PLMS'}, ")
    assert f"CFG scale: 4.5, Seed: {info['seed']}, Size: 1024x1024" in summary


def test_the_pipelines_errors_name_the_field_that_was_sent(api):
    for route, fields, start in (
        ("img2img", {"init_images": ["/etc/hostname"]}, "init_images is not an image"),
        ("txt2img", {"prompt": "a circle <lora:ink:0.5>"}, "prompt"),
        ("txt2img", {"prompt": "a circle AND a square"}, "prompt"),
        ("txt2img", {"sampler_name": "LCM", "steps": 51}, "steps"),
    ):
        assert detail_of(api.post(f"{V1}/{route}", json=QUICK | fields), 422).startswith(start)
    assert "docs/webui.md" in detail_of(api.post(f"{V1}/extra-single-image"), 404)


def test_basic_credentials_carry_the_key_on_these_routes_only(here):
    secret = here.add_key("alice").secret
    assert connect(here, username="anyone", password=secret).txt2img(**QUICK).image.size == (32, 32)
    assert here.api.get(f"{V1}/options", auth=(secret, "")).status_code == 200
    for header in ("", "Basic", "Basic !", "Basic é".encode(), f"Basic {secret}"):
        response = here.api.get(f"{V1}/options", headers={"Authorization": header})
        assert detail_of(response, 401) and response.headers["WWW-Authenticate"].startswith("Basic ")
    assert here.api.get("/v1/models", auth=("anyone", secret)).status_code == 401
    for method, header in (("GET", {"Sec-Fetch-Site": "cross-site"}), ("POST", {"Origin": "http://example.com"})):
        assert detail_of(here.api.request(method, f"{V1}/options", auth=("anyone", secret), headers=header), 403)


def test_a_model_switch_touches_only_that_caller(here):
    def model_of(api, **fields):
        return info_of(api.post(f"{V1}/txt2img", json=QUICK | fields))["sd_model_name"]

    shared, other = here.add_key("shared").secret, here.add_key("other").secret
    elsewhere = httpx2.HTTPTransport(local_address="127.0.0.2")
    with (
        http(here, auth=("anna", shared)) as anna,
        http(here, auth=("ben", shared)) as ben,
        http(here, auth=("anna", other)) as other_key,
        http(here, auth=("anna", shared), transport=elsewhere) as other_machine,
    ):
        tiny = {"sd_model_checkpoint": "tiny"}
        assert anna.post(f"{V1}/options", json=tiny).status_code == 200
        assert "sd, tiny" in detail_of(anna.post(f"{V1}/options", json={"sd_model_checkpoint": "absent"}), 404)
        assert [model_of(api) for api in (anna, ben, other_key, other_machine)] == ["tiny", "sd", "sd", "sd"]
        assert [model_of(ben, override_settings=tiny), model_of(ben)] == ["tiny", "sd"]
        assert model_of(ben, override_settings=tiny, override_settings_restore_afterwards=False) == model_of(ben)

        # To the caller, this is the same as if the model had been unloaded.
        here.store.keys.change("shared", pipelines=["sd"])
        wait_until(lambda: here.keys.find(shared).pipelines)
        assert "'tiny' is not being served" in detail_of(anna.post(f"{V1}/txt2img", json=QUICK), 404)
        options = anna.get(f"{V1}/options").json()
        assert anna.post(f"{V1}/options", json={**options, "sd_model_checkpoint": "sd"}).status_code == 200
        assert model_of(anna) == "sd"


def test_a_model_switch_holds_on_another_gateway_and_after_a_restart(server, here, tmp_path):
    assert here.api.post(f"{V1}/options", json={"sd_model_checkpoint": "tiny"}).status_code == 200
    with gateway_here(server.url("grpc"), tmp_path) as other:
        assert info_of(other.api.post(f"{V1}/txt2img", json=QUICK))["sd_model_name"] == "tiny"


def test_progress_an_interrupt_and_a_disconnect_touch_only_that_caller(roomy):
    def progress_of(api):
        return api.get(f"{V1}/progress").json()

    with (
        http(roomy, auth=("anna", "")) as anna,
        http(roomy, auth=("ben", "")) as ben,
        Client(roomy.url("grpc")) as client,
        ThreadPoolExecutor() as pool,
    ):
        with stalled(roomy):
            bens = pool.submit(ben.post, f"{V1}/txt2img", json=QUICK)
            running = wait_until(lambda: (seen := progress_of(ben))["state"]["sampling_steps"] and seen)
            assert 0 < running["progress"] < 1 and running["eta_relative"] > 0 and running["current_image"] is None
            assert progress_of(anna)["progress"] == progress_of(anna)["state"]["job_count"] == 0

            annas = pool.submit(anna.post, f"{V1}/txt2img", json={**QUICK, "steps": 500, "batch_size": 2})
            wait_until(lambda: client.load()["queued"] == 3)
            assert progress_of(anna)["state"]["job_count"] == 2
            anna.post(f"{V1}/interrupt")
            assert detail_of(annas.result(), 409) == "cancelled"

            body = json.dumps({**QUICK, "steps": 500}).encode()
            with http(roomy) as nameless:
                with half_sent(roomy.gateway, {"Content-Length": len(body)}, body, f"{V1}/txt2img"):
                    wait_until(lambda: progress_of(nameless)["state"]["sampling_steps"])
                wait_until(lambda: not progress_of(nameless)["state"]["job_count"])
        assert info_of(bens.result())["steps"] == 2
        # The cancelled jobs would take much longer.
        wait_until(lambda: not client.load()["queued"], seconds=10)


def test_progress_has_previews_once_they_are_turned_on(roomy):
    with http(roomy, auth=("watcher", "")) as api, ThreadPoolExecutor() as pool:
        api.post(f"{V1}/options", json={"live_previews_enable": True})
        request = pool.submit(api.post, f"{V1}/txt2img", json={**QUICK, "steps": 60})
        preview = wait_until(lambda: api.get(f"{V1}/progress").json()["current_image"] or request.done())
        assert api.get(f"{V1}/progress?skip_current_image=true").json()["current_image"] is None
        api.post(f"{V1}/interrupt")
    assert Image.open(io.BytesIO(base64.b64decode(preview))).getbbox()
