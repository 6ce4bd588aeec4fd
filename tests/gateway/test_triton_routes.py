"""Triton's HTTP routes: on its own port, and on the gateway behind the key."""

import json
import os

import httpx2
import pytest
import tritonclient.http
from tritonclient.utils import InferenceServerException

from sdtriton.client import AccessDeniedError, Client, InvalidRequestError, PipelineNotFoundError
from support.commands import error_of, ops
from support.gateway import PROMPT, gateway_over, half_sent
from support.load import SMALL, stalled, wait_until
from support.pictures import TOLERANCE, difference, make_photo
from support.stock import make_inputs, open_base64

KEY = "correct-horse"
QUICK = {"prompt": PROMPT, "steps": 2}


@pytest.fixture(params=["its own port", "the gateway"])
def url(request, server):
    return server.url("http") if request.param == "its own port" else server.gateway


@pytest.fixture
def triton(url):
    with httpx2.Client(base_url=url, trust_env=False, timeout=300) as connected:
        yield connected


def test_clients_work_from_afar_with_the_key(server, oracle, tmp_path):
    with gateway_over("--url", server.url("grpc"), key=KEY) as keyed:
        photo, request = make_photo(64, 64), {"seed": 1, "steps": 4}
        with Client(keyed.gateway, api_key=KEY) as client:
            picture = client.generate(PROMPT, init_image=photo, job_id="from-afar", **request).image
            assert difference(picture, oracle.draw(PROMPT, init_image=photo, **request)) <= TOLERANCE
            assert client.progress("from-afar")["state"] == "done"
            assert list(client.status()["pipelines"]) == ["sd", "tiny"]
            with pytest.raises(InvalidRequestError, match="steps must be"):
                client.generate("", steps=0)
        with (
            Client(keyed.gateway, "other", api_key=KEY) as client,
            pytest.raises(PipelineNotFoundError, match="sd, tiny"),
        ):
            client.generate("")
        for key in (None, "wrong"):
            with (
                Client(keyed.gateway, api_key=key) as client,
                pytest.raises(AccessDeniedError, match="SDTRITON_API_KEY"),
            ):
                client.generate("")

        query = ("query", PROMPT, "--steps", 2, "--url", keyed.gateway, "-o", tmp_path / "out.png")
        assert "key is missing" in error_of(*query)
        ops(*query, env=os.environ | {"SDTRITON_API_KEY": KEY})
        assert (tmp_path / "out.png").exists()

        with tritonclient.http.InferenceServerClient(keyed.address("Page")) as stock:
            inputs = make_inputs(tritonclient.http, {"prompt": [PROMPT] * 2, "steps": [4, 4], "seed": [1, -1]})
            with pytest.raises(InferenceServerException, match="key is missing"):
                stock.infer("sd", inputs)
            for packing in (None, "gzip", "deflate"):
                options = {"request_compression_algorithm": packing, "response_compression_algorithm": packing}
                answer = stock.infer("sd", inputs, "1", headers={"Authorization": f"Bearer {KEY}"}, **options)
                first, second = map(open_base64, answer.as_numpy("image")[:, 0])
                assert difference(first, oracle.draw(PROMPT, **request)) <= TOLERANCE < difference(first, second)


@pytest.mark.parametrize(
    ("headers", "words"),
    [
        ({"Origin": "https://example.com"}, "Another site"),
        ({"Sec-Fetch-Site": "cross-site"}, "Another site"),
        ({"Host": "example.com", "Origin": "http://example.com"}, "--allow-host"),
    ],
)
def test_a_web_page_is_refused(triton, headers, words):
    response = triton.post("/v2/models/sd/generate", json=QUICK, headers=headers)
    assert response.status_code == 403 and words in response.json()["error"]


def tensor(name="prompt", datatype="BYTES", data=("",), shape=(1, 1), **more):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data, **more}


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("sd/infer", {"inputs": [tensor("steps", "INT64", [2])]}, 400, "prompt is required"),
        ("sd/generate", {"steps": 2}, 400, "prompt is required"),
        ("sd/generate", {"prompt": "", "num_inference_steps": 2}, 400, "did you mean steps?"),
        ("sd/generate", {"prompt": "", "steps": 2.5}, 400, "not INT64"),
        ("sd/generate", {"prompt": "", "seed": 2**63}, 400, "not INT64"),
        ("sd/generate", {"prompt": "", "output_encoding": "binary"}, 400, "JSON can't carry"),
        ("sd/infer", {}, 400, "'inputs'"),
        ("sd/infer", {"inputs": [tensor(), tensor()]}, 400, "already exists"),
        ("sd/infer", {"inputs": [tensor(shape=[1])]}, 400, "unexpected shape"),
        ("sd/infer", {"inputs": [tensor(shape=[10**6] * 2)]}, 400, "[rows, 1]"),
        ("sd/infer", {"inputs": [tensor(), tensor("seed", "INT32", [1])]}, 400, "INT64"),
        ("sd/infer", {"inputs": [tensor(parameters={"binary_data_size": 4})]}, 400, "binary data"),
        ("sd/infer", {"inputs": [tensor()], "outputs": [{"name": "picture"}]}, 400, "picture"),
        ("sd/infer", "[" * 200_000, 400, "nested"),
        ("sd_denoise/infer", {"inputs": [tensor("job")]}, 400, "private"),
        ("sd_stream/infer", {"inputs": [tensor()]}, 400, "generate_stream"),
        ("other/generate", QUICK, 404, "unknown model"),
        ("sd/versions/2/generate", QUICK, 404, "unknown model"),
        ("sd/trace/setting", {}, 403, "restricted"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named_in_tritons_shape(triton, route, body, status, words):
    response = triton.post(f"/v2/models/{route}", content=body if isinstance(body, str) else json.dumps(body))
    assert response.status_code == status and words in response.json()["error"]


def test_a_body_past_the_limit_is_refused_unread(url):
    with half_sent(url, {"Content-Length": 64 * 2**20 + 1}, path="/v2/models/sd/infer") as connection:
        assert b"413" in connection.recv(100)


def test_its_own_port_has_no_other_route(server):
    with httpx2.Client(base_url=server.url("http"), trust_env=False) as triton:
        assert [triton.get(path).status_code for path in ("/", "/v1/models", "/v2")] == [404, 404, 200]


@pytest.mark.parametrize("route", ["sd/generate", "sd_stream/generate_stream"])
def test_a_disconnect_cancels_the_job(roomy, route):
    body = json.dumps({"prompt": "", "steps": 500, **SMALL}).encode()
    with Client(roomy.url("grpc")) as direct, stalled(roomy):
        for url in (roomy.url("http"), roomy.gateway):
            with half_sent(url, {"Content-Length": len(body)}, body, f"/v2/models/{route}"):
                wait_until(lambda: direct.load()["queued"])
            assert wait_until(lambda: not direct.load()["queued"], 20)
