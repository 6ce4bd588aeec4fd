"""Two passes are one request, on every API."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from sdtriton.client import Client, UnavailableError
from support.engines import STEP_SECONDS, graph_calls
from support.gateway import GENERATIONS, PROMPT, http
from support.load import wait_until
from support.pictures import TOLERANCE, difference
from support.stock import open_base64

REQUEST = {"seed": 1, "steps": 4, "scheduler": "euler", "hires": 1, "width": 104, "height": 96}


def test_each_api_gives_the_same_picture_and_its_settings_make_it_again(server, client, demo):
    result = client.generate(PROMPT, **REQUEST)
    assert difference(result.image, demo.draw(PROMPT, **REQUEST)) <= TOLERANCE
    reported = [result.info[name] for name in ("hires", "first_pass_width", "first_pass_height", "hires_steps")]
    assert reported == [1, 64, 64, 2]
    settings = {name: value for name, value in result.settings.items() if name not in ("flagged", "warnings")}
    assert client.generate(**settings).data == result.data
    with http(server) as api:
        [picture] = api.post(GENERATIONS, json={"prompt": PROMPT, "embed_settings": True, **REQUEST}).json()["data"]
        file = api.post("/predictions/sd", json={"prompt": PROMPT, **REQUEST}).content
    assert difference(Image.open(io.BytesIO(file)), result.image) == 0
    picture = open_base64(picture["b64_json"])
    assert difference(picture, result.image) == 0
    assert json.loads(picture.text["parameters"]) == result.settings | {"model": "sd"}


def test_progress_and_previews_span_both_passes(roomy):
    previews = []
    with Client(roomy.url("grpc")) as client:
        client.generate(PROMPT, hires_steps=8, previews=3, on_preview=previews.append, **REQUEST)
    assert [(each.step, each.steps, each.image.size) for each in previews] == [
        (3, 12, (16, 16)),
        (6, 12, (26, 24)),
        (9, 12, (26, 24)),
    ]


def test_admission_counts_the_second_pass(roomy):
    calls = len(graph_calls(roomy, "sd_unet"))
    with Client(roomy.url("grpc"), retries=0) as client, pytest.raises(UnavailableError, match="deadline"):
        client.generate(PROMPT, hires_steps=500, hires_strength=1, deadline=100 * STEP_SECONDS, **REQUEST)
    assert len(graph_calls(roomy, "sd_unet")) == calls


def test_a_cancel_in_the_second_pass_ends_it(roomy):
    with Client(roomy.url("grpc"), retries=0) as client, ThreadPoolExecutor(1) as pool:
        job = pool.submit(client.generate, PROMPT, hires_steps=250, job_id="two passes", **REQUEST)
        wait_until(lambda: client.progress("two passes").get("step", 0) > REQUEST["steps"])
        assert client.progress("two passes")["steps"] == 254 and client.cancel("two passes")
        with pytest.raises(UnavailableError, match="cancelled"):
            job.result()
