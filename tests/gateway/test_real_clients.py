"""Requests as Open WebUI, LiteLLM, LangChain, LibreChat and reverse proxies send them."""

import base64
import io

import pytest
from PIL import Image

from support.gateway import EDITS, GENERATIONS, PROMPT, QUICK, problem_of
from support.pictures import difference, file_of, make_photo, mean_difference
from support.stock import open_base64


def picture_of(response):
    assert response.status_code == 200, response.text
    return open_base64(response.json()["data"][0]["b64_json"])


def test_open_webui_sends_the_latest_photo_first_and_gets_no_link(api):
    latest, earlier = make_photo(32, 32), make_photo(32, 32, seed=1)
    files = [("image[]", ("image.png", file_of(photo))) for photo in (latest, earlier)]
    fields = {"prompt": PROMPT, "model": "gpt-image-1", "strength": 0}
    response = api.post(EDITS, data=fields, files=files, headers={"User-Agent": "Python/3.11 aiohttp/3.13.2"})
    assert difference(picture_of(response), latest) == 0
    [picture] = response.json()["data"]
    assert "url" not in picture and "of 2 it used the first" in picture["info"]["warnings"][0]
    assert "sent 2 times" in problem_of(api.post(EDITS, data={**fields, "seed": [1, 2]}, files=files), 400)["message"]


def test_litellms_extra_headers(api):
    assert picture_of(api.post(GENERATIONS, json={**QUICK, "extra_headers": {"X-Trace": "1"}}))
    form = {**QUICK, "extra_headers[X-Trace]": "1", "extra_headers[X-Team]": "a"}
    assert picture_of(api.post(EDITS, data=form, files={"image": file_of(make_photo(32, 32))}))


@pytest.mark.parametrize("model", [None, "sd", "gpt-image-1"])
def test_langchain_finds_a_link_whatever_the_model(api, model):
    [picture] = api.post(GENERATIONS, json={**QUICK, "model": model}).json()["data"]
    assert api.get(picture["url"]).content == base64.b64decode(picture["b64_json"])
    assert "url" not in api.post(GENERATIONS, json={**QUICK, "response_format": "b64_json"}).json()["data"][0]


@pytest.mark.parametrize(
    ("size", "drawn"), [((256, 256), (128, 128)), ((1792, 1024), (169, 96)), ((1024, 1536), (104, 156))]
)
def test_a_standard_size_past_the_limit_is_drawn_in_its_shape_and_enlarged(api, client, size, drawn):
    response = api.post(GENERATIONS, json={**QUICK, "seed": 1, "size": "{}x{}".format(*size), "output_format": "jpeg"})
    picture, small = picture_of(response), client.generate(PROMPT, seed=1, steps=2, width=drawn[0], height=drawn[1])
    assert (picture.format, picture.size, response.json()["size"]) == ("JPEG", size, "{}x{}".format(*size))
    assert mean_difference(picture, small.image.resize(size, Image.Resampling.LANCZOS)) < 1


def test_a_size_sent_by_habit_crops_the_photo(api):
    photo = make_photo(256, 128)
    fields = {"prompt": "", "size": "1024x1024", "strength": 0}
    picture = picture_of(api.post(EDITS, data=fields, files={"image": file_of(photo)}))
    assert mean_difference(picture, photo.crop((64, 0, 192, 128)).resize((1024, 1024))) < 1


@pytest.mark.parametrize("output_format", ["jpeg", "webp"])
def test_output_compression(api, output_format):
    def file(**fields):
        response = api.post(GENERATIONS, json={**QUICK, "seed": 1, "output_format": output_format, **fields})
        return base64.b64decode(response.json()["data"][0]["b64_json"])

    worst, usual, best = file(output_compression=0), file(), file(output_compression=100)
    assert len(worst) < len(usual) < len(best) and Image.open(io.BytesIO(worst)).format == output_format.upper()


def test_head(api):
    link = api.post(GENERATIONS, json=QUICK).json()["data"][0]["url"]
    for path in (link, "/", "/health/ready", "/v1/models/", "/v2/health/ready", "/docs"):
        head, whole = api.head(path), api.get(path)
        assert (head.status_code, head.content) == (200, b"") and int(head.headers["Content-Length"]) == len(
            whole.content
        )


@pytest.mark.parametrize(
    ("path", "headers", "start"),
    [
        ("", {"X-Forwarded-Proto": "https", "Host": "gpu-box"}, "https://gpu-box"),
        ("", {"Forwarded": 'for=10.0.0.1;proto=https;host="example.com:8443"'}, "https://example.com:8443"),
        ("", {"X-Forwarded-Host": "example.com, inner", "X-Forwarded-Prefix": "/sd/"}, "http://example.com/sd"),
        ("/sd", {"Host": "gpu-box", "X-Forwarded-Prefix": "/sd"}, "http://gpu-box/sd"),
        ("", {"Host": "gpu-box", "X-Forwarded-Host": '"><b>', "X-Forwarded-Prefix": "//example.com"}, "http://gpu-box"),
    ],
)
def test_links_behind_a_proxy(api, path, headers, start):
    link = api.post(path + GENERATIONS, json=QUICK, headers=headers).json()["data"][0]["url"]
    assert link.rpartition("/")[0] == f"{start}/pictures"
