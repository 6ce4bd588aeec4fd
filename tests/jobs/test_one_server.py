"""One `ops serve` with its log and traces, whose worker dies under a stored job and under a batch."""

import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from sdtriton.client import Client
from support import engines
from support.commands import OPS, ops, serving
from support.gateway import EDITS, GENERATIONS, QUICK, http, problem_of
from support.jobs import collect, state_of, submit
from support.load import SMALL, wait_until
from support.torchserve import PNG

pytestmark = pytest.mark.xdist_group("one server")
SECRET, PROMPT = "the-operators-key", "a confidential circle"


@pytest.fixture(scope="module")
def spans():
    """Yields a collector's URL, and the spans that it has been sent."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            received.extend(
                span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans
            )
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{collector.server_port}", received
        collector.shutdown()


@pytest.fixture(scope="module")
def served(demo_repository, spans, tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "log"
    variables = {"SDTRITON_API_KEY": SECRET, "OTEL_EXPORTER_OTLP_ENDPOINT": spans[0], "OTEL_BSP_SCHEDULE_DELAY": "100"}
    environment = engines.wrapped_by(engines.killed_by_24_pixels) | variables
    with log.open("w") as file, serving(demo_repository, env=environment, stderr=file) as server:
        server.log = log
        with http(server, headers={"Authorization": f"Bearer {SECRET}"}) as server.api:
            yield server


def lines_of(server, **fields):
    lines = map(json.loads, server.log.read_text().split("\n")[:-1])
    return [line for line in lines if fields.items() <= line.items()]


def line_for(server, response):
    [line] = wait_until(lambda: lines_of(server, event="request", request_id=response.headers["X-Request-Id"]))
    return line


def test_each_request_has_a_line_with_its_id_and_no_prompt_or_secret(served):
    api, request = served.api, {**QUICK, "prompt": PROMPT}
    done = api.post(GENERATIONS, json={**request, "n": 2})
    line = line_for(served, done)
    assert {"key": "default", "pipeline": "sd", "version": 1, "outcome": "done", "pictures": 2}.items() <= line.items()
    assert line["timings"].keys() == {"prepare", "queue", "denoise", "finish"} and line["seconds"] > 0
    link = done.json()["data"][0]["url"]
    cases = [
        (api.get(link), "done", None),
        (api.post(f"/predictions/sd?prompt={PROMPT}&steps=2", content=PNG), "done", None),
        (api.post(GENERATIONS, json={**request, "scheduler": PROMPT}), "invalid", "invalid_value scheduler"),
        (api.post(GENERATIONS, json={PROMPT: 1}), "invalid", "unknown_parameter"),
        (api.post(GENERATIONS, json={**request, "deadline": 0}), "expired", "deadline_passed"),
        (api.post("/v2/models/sd/generate", json={"prompt": f"<lora:{PROMPT}>"}), "invalid", "invalid_value prompt"),
        (api.post("/predictions/none", content=PNG), "invalid", "model_not_found"),
        (api.get("/v1/jobs/%0Aforged", headers={"Authorization": f"Bearer {SECRET}x"}), "refused", "invalid_api_key"),
    ]
    for response, outcome, reason in cases:
        line = line_for(served, response)
        assert (line["status"], line["outcome"], line.get("reason")) == (response.status_code, outcome, reason)
        assert response.is_success or line["request_id"] in response.text
    with api.stream("POST", GENERATIONS, json={**request, "steps": 500, "stream": True}) as abandoned:
        pass
    assert line_for(served, abandoned)["reason"] == "disconnected"
    with Client(served.url("grpc")) as client:
        client.generate(PROMPT, steps=2, **SMALL)
    wait_until(lambda: lines_of(served, route="gRPC", outcome="done"))
    assert len(lines_of(served, route="gRPC")) == 1
    assert not [text for text in ("confidential", SECRET, link.rpartition("/")[2]) if text in served.log.read_text()]


def test_a_trace_runs_from_the_caller_through_each_stage(served, spans):
    def trace_of(number, last_count):
        found = [span for span in spans[1] if span.trace_id == bytes([number]) * 16]
        return len(found) == last_count and {span.name: span for span in found}

    def header(number):
        return {"traceparent": f"00-{f'{number:02x}' * 16}-{'0f' * 8}-01"}

    response = served.api.post(
        f"{EDITS}?prompt=confidential", data={**QUICK, "prompt": PROMPT}, files={"image": PNG}, headers=header(1)
    )
    trace = wait_until(lambda: trace_of(1, 4))
    assert [trace[name].parent_span_id for name in ("prepare", "denoise", "finish")] == [trace["POST"].span_id] * 3
    assert trace["POST"].parent_span_id.hex() == "0f" * 8 and line_for(served, response)["trace_id"] == "01" * 16
    submit(served.api, header(2), prompt=PROMPT)
    trace = wait_until(lambda: trace_of(2, 5))
    assert trace["stored job"].parent_span_id == trace["POST"].span_id
    assert trace["denoise"].parent_span_id == trace["stored job"].span_id
    assert "confidential" not in str(spans[1])


def test_a_batch_and_stored_jobs_ride_out_a_restart(served, tmp_path):
    command = [
        OPS,
        "query",
        PROMPT,
        "-n",
        "60",
        "--steps",
        "10",
        "--size",
        "32x32",
        "--seed",
        "1",
        "-o",
        f"{tmp_path}/",
    ]
    with subprocess.Popen(
        [*command, "--url", served.url("http")], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as batch:
        paths = [submit(served.api, seed=seed, steps=10) for seed in range(6)]
        wait_until(lambda: len(os.listdir(tmp_path)) > 2)
        served.stub_of("_workers-cpu").kill()
        assert b"the server is down" in batch.stderr.read()
    assert batch.returncode == 0
    assert sorted(os.listdir(tmp_path)) == sorted(f"a-confidential-circle-{seed}.png" for seed in range(1, 61))
    assert [collect(served.api, path).json()["data"][0]["info"]["seed"] for path in paths] == list(range(6))
    assert any("_workers-cpu died, so Triton is restarting" in line["event"] for line in lines_of(served))


@pytest.mark.slow
def test_a_job_that_keeps_killing_the_worker_fails_after_three_tries_and_takes_no_other(served, demo_repository):
    before = [submit(served.api, steps=100) for _ in range(3)]
    poison = submit(served.api, size="24x24", job_id="poison")
    after = [submit(served.api, steps=100) for _ in range(3)]
    wait_until(lambda: state_of(served.api, poison) == "failed", 400)
    assert "3 tries" in problem_of(collect(served.api, poison), 503)["message"]
    assert [collect(served.api, path).status_code for path in before + after] == [200] * 6
    outcomes = [line["outcome"] for line in lines_of(served, event="stored job", job_id="poison")]
    assert outcomes == ["retrying", "retrying", "failed"]
    assert ops("usage", "--state", served.state, "--json").stdout.count('"key": "default"') == 1
