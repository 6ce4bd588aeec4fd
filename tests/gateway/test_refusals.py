"""Wrong, oversized and uninvited requests."""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support.commands import error_of
from support.gateway import EDITS, GENERATIONS, QUICK, gateway_over, half_sent, http, problem_of
from support.pictures import file_of, make_photo

KEY = "correct-horse"


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"prompt": None}, "prompt", "required"),
        ({"prompt": "\ud800"}, "prompt", "unicode"),
        ({"prompt": "x" * 10_001}, "prompt", "10000"),
        ({"n": 0}, "n", "1"),
        ({"n": 11}, "n", "1 to 10"),
        ({"size": "big"}, "size", "WIDTHxHEIGHT"),
        ({"size": "0x0"}, "size", "These sizes fit"),
        ({"width": 32}, "size", "not both"),
        ({"steps": 501}, "steps", "500"),
        ({"steps": 51, "scheduler": "lcm"}, "steps", "1 to 50"),
        ({"seed": 2**63 - 1, "n": 2}, "seed", "from 0"),
        ({"strength": float("nan")}, "strength", "finite"),
        ({"output_format": "svg"}, "output_format", "webp"),
        ({"background": "transparent"}, "background", "opaque"),
        ({"guidence_scale": 3}, "guidence_scale", "did you mean guidance_scale"),
        ({"num_inference_steps": 3}, "num_inference_steps", "did you mean steps"),
        ({"output_compression": 101}, "output_compression", "100"),
        ({"size": "1000x1000"}, "size", "1792x1024, and any with no more pixels than 128x128"),
        ({"image": "x"}, "image", "/v1/images/edits"),
    ],
)
def test_a_wrong_field_is_named(api, fields, param, words):
    problem = problem_of(api.post(GENERATIONS, content=json.dumps({**QUICK, **fields})), 400)
    assert problem["param"] == param and words in problem["message"]


def test_unset_fields_and_a_forgotten_content_type_are_taken(api):
    body = json.dumps({**QUICK, "seed": -1, "negative_prompt": "", "model": None, "scheduler": ""})
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert api.post(GENERATIONS, content=body, headers=headers).json()["data"][0]["info"]["seed"] >= 0


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b"\xff\xfe{\0}\0", b'{"seed": ' + b"9" * 9000 + b"}"])
def test_a_body_that_is_no_object(api, body):
    assert "JSON" in problem_of(api.post(GENERATIONS, content=body), 400)["message"]


def test_other_mistakes_have_the_same_shape(api):
    assert problem_of(api.post(EDITS, json=QUICK), 400)["param"] == "image"
    assert problem_of(api.post(EDITS, data=QUICK, files={"image": ("a.png", b"")}), 400)["param"] == "image"
    assert problem_of(api.post(EDITS, content=b"x", headers={"Content-Type": "multipart/form-data"}), 400)
    assert problem_of(api.get(GENERATIONS), 405) and problem_of(api.post("/v1/chat/completions"), 404)
    assert problem_of(api.get("/pictures/guess.png"), 404)


def test_no_link_is_fetched_and_no_path_is_read(api, tmp_path):
    make_photo(32, 32).save(tmp_path / "mine.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        link = f"http://127.0.0.1:{listener.getsockname()[1]}/mine.png"
        for photo in ({"image": link}, {"images": [{"image_url": link}]}, {"init_image": str(tmp_path / "mine.png")}):
            assert "not fetched" in problem_of(api.post(EDITS, json={**QUICK, **photo}), 400)["message"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("headers", "start", "answer"),
    [
        ({"Content-Length": 10**9}, b"", b"413"),
        ({"Content-Length": 400_000}, b"[" * 200, b"nested at most"),
        ({"Content-Length": 10**7}, b'{"n": 5000, "init_image": "', b"n must be"),
        (
            {"Content-Length": 10**7, "Content-Type": "multipart/form-data; boundary=b"},
            b'--b\r\nContent-Disposition: form-data; name="n"\r\n\r\n5000\r\n--b\r\n',
            b"n must be",
        ),
    ],
)
def test_limits_apply_before_the_body_has_arrived(server, headers, start, answer):
    with half_sent(server.gateway, headers, start) as connection:
        received = b""
        while answer not in received:
            more = connection.recv(4096)
            assert more, received
            received += more


def test_a_gigabyte_and_deep_nesting_leave_memory_flat_and_the_server_well(server, api):
    def peak():
        return 1024 * int(Path(f"/proc/{server.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])

    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    before, sent = psutil.Process(server.process.pid).memory_info().rss, 0
    with half_sent(server.gateway, {"Transfer-Encoding": "chunked"}, b'b\r\n{"prompt":"\r\n') as connection:
        with suppress(ConnectionError):
            while sent < 1000:
                connection.sendall(b"100000\r\n" + b"x" * 2**20 + b"\r\n")
                sent += 1
        assert b"413" in connection.recv(100) and sent < 100
    assert "nested" in problem_of(api.post(GENERATIONS, content=b"[" * 200_000 + b"]" * 200_000), 400)["message"]
    assert peak() - before < 16 * 2**20
    assert api.post(EDITS, data=QUICK, files={"image": file_of(make_photo(900, 700), "BMP")}).status_code == 200


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": "https://example.com"}, "cross_site"),
        ({"Origin": "null"}, "cross_site"),
        ({"Sec-Fetch-Site": "same-site"}, "cross_site"),
        ({"Host": "example.com", "Origin": "http://example.com", "Sec-Fetch-Site": "same-origin"}, "unknown_host"),
    ],
)
def test_another_sites_page_is_refused(api, headers, code):
    response = api.post(GENERATIONS, json=QUICK, headers=headers)
    assert problem_of(response, 403)["code"] == code and "access-control-allow-origin" not in response.headers


def test_a_key(server):
    with gateway_over("--url", server.url("grpc"), key=KEY) as keyed, http(keyed) as api:
        for given in ("", "Bearer", f"Bearer {KEY[:-1]}", f"Basic {KEY}", "Bearer é".encode()):
            for path in ("/v1/models", "/v1/status", "/v1/jobs/x", "/%76%31/models"):
                assert problem_of(api.get(path, headers={"Authorization": given}), 401)["code"] == "invalid_api_key"
        assert problem_of(api.post(GENERATIONS, json=QUICK), 401)
        for path in ("/v2", "/v2/health/ready", "/unknown", "/page/../v1/models", "/pictures/a/b"):
            assert api.get(path).status_code == api.head(path).status_code == 401
        assert api.get("/health/v1/models", headers={"X-Forwarded-Prefix": "/health"}).status_code == 401
        right = {"Authorization": f"bearer {KEY}"}
        link = api.post(GENERATIONS, json={**QUICK, "response_format": "url"}, headers=right).json()["data"][0]["url"]
        for path in (
            link,
            "/",
            "/page/main.js",
            "/docs",
            "/docs-files/swagger-ui.css",
            "/health/live",
            "/health/ready",
        ):
            assert api.get(path, headers={"Host": "example.com"}).status_code == 200


def test_with_triton_away_it_is_live_and_not_ready():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        flags = ("--url", f"grpc://127.0.0.1:{silent.getsockname()[1]}", "--allow-host", "https://Example.com:8/")
        with gateway_over(*flags) as alone, http(alone, headers={"Host": "example.com"}) as api:
            assert api.get("/health/live").status_code == 200 and not api.get("/v1/status").json()["ready"]
            for response in (api.get("/health/ready"), api.get("/v1/models"), api.post(GENERATIONS, json=QUICK)):
                assert problem_of(response, 503) and response.headers["Retry-After"] == "5"


def test_wrong_calls(tmp_path):
    assert "SDTRITON_API_KEY to a key, or pass --no-auth" in error_of(
        "serve", "--host", "0.0.0.0", status=2, cwd=tmp_path
    )
    assert "ASCII" in error_of("serve", status=2, cwd=tmp_path, env=os.environ | {"SDTRITON_API_KEY": "clé"})
    assert "--url or --service" in error_of("gateway", status=2)
    assert "not a server's URL" in error_of("gateway", "--api-port", 0, "--url", "localhost", status=2)
