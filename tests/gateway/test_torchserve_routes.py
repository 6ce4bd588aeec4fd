"""TorchServe's callers, on real Triton. `test_real_torchserve.py` shows that TorchServe answers them alike."""

import base64
import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest
from PIL import Image

from sdtriton.client import Client
from support.gateway import PROMPT, gateway_over, half_sent
from support.load import SMALL, stalled, start_job, wait_until
from support.pictures import TOLERANCE, difference, file_of, make_mask, make_photo
from support.programs import need
from support.torchserve import (
    BASE64,
    CURL_WAYS,
    HEALTHY,
    NOT_FOUND,
    PHOTO,
    PING_METHODS,
    PNG,
    QUEUE_IS_FULL,
    WAYS_TO_SEND,
    call,
    curl,
    failure_of,
    message_of,
    picture_of,
)

SETTINGS = {"prompt": PROMPT, "seed": 3, "steps": 2, "strength": 0.5}
QUERY = f"?{urlencode(SETTINGS)}"


@pytest.fixture
def url(server):
    return f"{server.gateway}/predictions/sd"


@pytest.fixture(scope="module")
def expected(oracle):
    return oracle.draw(**SETTINGS, init_image=PHOTO)


@pytest.mark.parametrize("way", WAYS_TO_SEND)
def test_each_way_to_send_a_photo(url, expected, way):
    response = call(url + QUERY, **WAYS_TO_SEND[way]())
    assert difference(picture_of(response), expected) <= TOLERANCE
    assert (response.headers["content-type"], response.headers["x-seed"]) == ("image/png", "3")


@pytest.mark.parametrize("flags", [*CURL_WAYS, ("--data-binary", "@{}")])
def test_curl(url, expected, flags, tmp_path):
    need("curl")
    assert difference(Image.open(io.BytesIO(curl(url + QUERY, flags, tmp_path))), expected) <= TOLERANCE


@pytest.mark.parametrize(
    "arguments",
    [
        {"files": {"data": PNG}, "data": SETTINGS, "params": {"seed": 99}},
        {"files": {"data": PNG, **{name: str(value) for name, value in SETTINGS.items()}}},
        {"files": {"photo": PNG}, "data": {**SETTINGS, "user_id": "7", "style": "read by no hook"}},
        {"data": {"data": BASE64, **SETTINGS}},
        {"json": {"image": BASE64, **SETTINGS, "steps": None, "num_inference_steps": 2}},
        {"data": b"\xef\xbb\xbf\r\n" + json.dumps({"init_image": BASE64, **SETTINGS}).encode()},
    ],
)
def test_settings_come_as_fields_of_any_kind(url, expected, arguments):
    assert difference(picture_of(call(url, **arguments)), expected) <= TOLERANCE


def test_a_mask_a_prompt_alone_and_a_file_format(url, oracle):
    mask = make_mask(*PHOTO.size)
    picture = picture_of(call(url + QUERY, files={"data": PNG, "mask": file_of(mask)}))
    assert difference(picture, oracle.draw(**SETTINGS, init_image=PHOTO, mask_image=mask)) <= TOLERANCE
    response = call(url + QUERY, headers={"Accept": "image/jpeg"})
    assert (picture_of(response).format, picture_of(response).size) == ("JPEG", (64, 64))
    assert response.headers["x-warning"] == "strength has no effect without an init_image"


def test_a_photo_of_several_megabytes_in_a_text_field(url):
    photo = file_of(make_photo(900, 700), "BMP")
    expected = call(url + QUERY, data=photo).content
    for arguments in ({"files": {"data": (None, base64.b64encode(photo))}}, {"data": {"data": photo}}):
        assert difference(picture_of(call(url + QUERY, **arguments)), Image.open(io.BytesIO(expected))) <= TOLERANCE


def test_a_photo_that_starts_like_a_form(url):
    photo = file_of(make_photo(61, 32), "GIF")
    assert photo.startswith(b"GIF87a=")
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert picture_of(call(url + QUERY, data=photo, headers=headers)).size == (61, 32)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"params": {"seed": 1}}, "The request is empty"),
        ({"data": PNG}, "prompt is required"),
        ({"data": b"a lighthouse", "params": SETTINGS}, "body is not an image"),
        ({"files": {"data": PNG[:200]}, "params": SETTINGS}, "data is truncated"),
        ({"files": {"data": b""}, "params": SETTINGS}, "data is empty"),
        ({"files": {"data": PNG, "image": PNG}}, "either data or image"),
        ({"files": {"data": PNG, "logo": PNG}}, "'logo' must be UTF-8 text"),
        ({"data": b"prompt=caf\xe9", "headers": {"Content-Type": "application/x-www-form-urlencoded"}}, "UTF-8"),
        ({"data": {"a": list(range(101))}}, "more than 100 fields"),
        ({"json": {"num_inference_steps": 0}}, "num_inference_steps: Input should be greater"),
        ({"json": {"prompt": "", "strength": "NaN"}}, "strength"),
        ({"json": {"prompt": "", "photo": "A" * 200_000}}, "'photo' is not an input"),
        ({"json": {"prompt": "", "style": 1, "extra": "[]"}}, "extra must be a JSON object"),
        ({"json": {"prompt": "", "strenght": 1}}, "did you mean strength"),
        ({"data": b'{"prompt": '}, "must be JSON"),
    ],
)
def test_a_wrong_request_is_told_why(url, arguments, words):
    assert words in message_of(call(url, **arguments))


def test_names_versions_and_methods(server, url):
    response = call(f"{url}/1.0{QUERY}", data=PNG)
    assert response.ok and call(f"{url}/{response.headers['x-pipeline-version']}{QUERY}", "PUT", data=PNG).ok
    for path, (error_type, words) in NOT_FOUND.items():
        response = call(server.gateway + path, data=PNG)
        assert failure_of(response) == (404, error_type) and message_of(response, 404).startswith(words)
    # Any site's page can make a browser send a GET.
    assert failure_of(call(url + QUERY, "GET")) == (405, "MethodNotAllowedException")


def test_ping(server):
    for method in PING_METHODS:
        response = call(f"{server.gateway}/ping", method)
        assert (response.status_code, response.json()) == (200, HEALTHY)


def test_the_key_and_a_triton_that_is_away():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with gateway_over("--url", f"grpc://127.0.0.1:{silent.getsockname()[1]}", key="sesame") as keyed:
            url = f"{keyed.gateway}/predictions/sd"
            for key in (None, "barley"):
                assert failure_of(call(url, key=key, data=PNG)) == (401, "InvalidKeyException")
            response = call(url, key="sesame", data=PNG)
            assert failure_of(response) == (503, "ServiceUnavailableException") and response.headers["Retry-After"]
            response = call(f"{keyed.gateway}/ping", "GET")
            assert (response.status_code, response.json()) == (500, {"status": "Unhealthy"})


def test_the_guards_of_every_route(server, url):
    assert "Another site" in message_of(call(url + QUERY, data=PNG, headers={"Origin": "https://example.com"}), 403)
    with half_sent(server.gateway, {"Content-Length": 10**9}, path="/predictions/sd") as connection:
        assert b" 413 " in connection.recv(100)


def test_a_full_queue(paced):
    with Client(paced.url("grpc")) as direct, ThreadPoolExecutor() as pool:
        start_job(pool, direct, "fills-the-queue", 200)
        request = {"prompt": PROMPT, "steps": 20, "priority": 9, **SMALL}
        response = call(f"{paced.gateway}/predictions/sd", json=request)
        direct.cancel("fills-the-queue")
    assert failure_of(response) == QUEUE_IS_FULL and int(response.headers["Retry-After"]) > 0


def test_the_request_id_names_the_job_and_a_disconnect_cancels_it(roomy):
    with Client(roomy.url("grpc")) as direct:
        request_id = call(f"{roomy.gateway}/predictions/sd{QUERY}", data=PNG).headers["x-request-id"]
        assert direct.progress(request_id)["state"] == "done"
        with stalled(roomy):
            path = f"/predictions/sd?{urlencode({**SETTINGS, 'steps': 40, 'job_id': 'hung-up'})}"
            with half_sent(roomy.gateway, {"Content-Length": len(PNG)}, PNG, path):
                wait_until(lambda: "step" in direct.progress("hung-up"))
            wait_until(lambda: direct.progress("hung-up")["state"] == "cancelled")
