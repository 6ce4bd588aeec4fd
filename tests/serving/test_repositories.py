"""Other repositories than a fresh one under `ops serve`: the last release's, PyTorch's, and stock Triton's."""

import json
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from PIL import Image

from sdtriton.client import Client, InvalidRequestError, SdtritonError, UnavailableError
from sdtriton.model_repository import configs
from sdtriton.model_repository.data_folder import make_data_folder
from sdtriton.model_repository.tuning_file import read_tuning
from sdtriton.supervisor import triton_server
from sdtriton.supervisor.placement import Placement
from support import engines, scripted_hooks
from support.commands import is_gone, ops, serving
from support.load import start_job, wait_until
from support.pictures import TOLERANCE, difference, make_mask, make_photo
from support.stock import infer, statistics
from support.stock_triton import stock_triton
from support.streams import grpc_events

PROMPT = "a red circle on a blue background"
REQUESTS = [
    {"seed": 1, "steps": 5},
    {"seed": 2, "steps": 6, "init_image": make_photo(72, 56), "mask_image": make_mask(72, 56), "scheduler": "unipc"},
]


@pytest.fixture
def release_1(test_data, tmp_path):
    with tarfile.open(test_data / "release-1/models.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "models"


def test_release_1_gives_the_same_pictures_and_keeps_its_tuning(release_1, test_data):
    before = {path: path.read_bytes() for path in release_1.rglob("*") if path.is_file()}
    tuned = json.loads((release_1 / "tuned/tuning.json").read_text())["defaults"]
    with serving(release_1, "--allow-cpu") as server:
        for file, request in json.loads((test_data / "release-1/requests.json").read_text()).items():
            with Client(server.url("grpc"), request.pop("model")) as client:
                result = client.generate(**request)
            assert difference(result.image, Image.open(test_data / "release-1" / file)) <= TOLERANCE, file
            assert (tuned.items() <= result.info.items()) == (file == "tuned.png")
        # It has today's worker, and no process for each graph.
        assert server.stub_of("_workers-cpu") and not any(
            "sd_unet" in " ".join(p.cmdline()) for p in server.descendants()
        )
    assert before == {path: path.read_bytes() for path in release_1.rglob("*") if path.is_file()}

    progress = ops(
        "export", "--model", "demo", "--name", "tuned", "--engine", "torch", "--repository", release_1
    ).stderr
    assert "Keeping the tuned defaults" in progress and read_tuning(release_1, "tuned").defaults == tuned


@pytest.mark.parametrize("age", ["today", pytest.param("release 1", marks=pytest.mark.slow)])
def test_stock_triton_serves_it_with_a_model_for_each_graph(request, age, oracle, tmp_path):
    repository = tmp_path / "stock"
    exported = request.getfixturevalue("demo_repository" if age == "today" else "release_1")
    for model in exported.glob("sd*"):
        shutil.copytree(model, repository / model.name)
    make_data_folder(repository)
    with stock_triton(repository, tmp_path) as server, Client(server.url("grpc")) as client:
        for settings in REQUESTS:
            assert difference(client.generate(PROMPT, **settings).image, oracle.draw(PROMPT, **settings)) <= TOLERANCE
        calls = statistics(server, "sd_unet_cached").execution_count
        picture = client.generate(PROMPT, seed=1, steps=6, scheduler="euler", cache_interval=3).image
        assert statistics(server, "sd_unet_cached").execution_count == calls + 4
        with grpc_events(server, prompt=PROMPT, steps=2) as events:
            assert "image" in list(events)[-1]
        with Client(server.url("http")) as over_http:
            previews, request = [], {"init_image": make_photo(64, 64), "seed": 1, "strength": 1}
            streamed = over_http.generate(PROMPT, on_preview=previews.append, **request)
            assert streamed.data == client.generate(PROMPT, **request).data
            assert bool(previews) is (age == "today")
            with pytest.raises(InvalidRequestError, match="steps must be"):
                over_http.generate(PROMPT, on_preview=previews.append, steps=0)
    with oracle.shortcuts(6, 3):
        assert difference(picture, oracle.draw(PROMPT, seed=1, steps=6, scheduler="euler")) <= TOLERANCE


@pytest.mark.slow
def test_stock_triton_runs_hooks_and_their_processes_die_with_the_stage(demo_repository, oracle, tmp_path):
    repository = shutil.copytree(demo_repository, tmp_path / "models")
    flags = ("--prompt", PROMPT, "--hooks", scripted_hooks.__file__)
    ops("export", "--model", "demo", "--target", "cpu", "--repository", repository, *flags)
    with stock_triton(repository, tmp_path) as server, Client(server.url("http"), timeout=30) as client:
        extra = {"before": "request.steps = 5", "after": "result.image = result.image.rotate(90)"}
        expected = oracle.draw(PROMPT, seed=1, steps=5).rotate(90)
        assert difference(client.generate(seed=1, extra=extra).image, expected) <= TOLERANCE
        assert client.generate(init_image=make_photo(640, 480), restore_size=1, steps=2).image.size == (640, 480)

        with ThreadPoolExecutor() as pool:
            pool.submit(client.generate, extra={"before": f"wait_for({str(tmp_path / 'never')!r})"}, deadline=3)
            hook = psutil.Process(int(wait_until(lambda: next(tmp_path.glob("never.*"), None)).name.split(".")[1]))
            hook.parent().kill()
            wait_until(lambda: is_gone(hook), 10)


@pytest.mark.slow
def test_pytorch_on_two_devices(oracle, tmp_path, monkeypatch):
    """Admission picks the worker, and a picture stays on it."""
    repository = tmp_path / "models"
    ops("export", "--model", "demo", "--target", "cpu", "--engine", "torch", "--repository", repository)
    assert not list(repository.rglob("*.onnx"))
    monkeypatch.setattr(triton_server, "place", lambda *_: Placement(("cpu:0", "cpu:1"), "two devices"))
    for name, value in engines.wrapped_by(engines.paced).items():
        monkeypatch.setenv(name, value)

    with (
        triton_server.TritonServer(repository, max_wait=600) as server,
        Client(server.url("grpc"), retries=0) as client,
        ThreadPoolExecutor(2) as pool,
    ):
        log = Path(server.processes[0].cwd(), "calls.log")
        long = start_job(pool, client, "long", 500)
        log.write_text("")
        for settings in REQUESTS:
            assert difference(client.generate(PROMPT, **settings).image, oracle.draw(PROMPT, **settings)) <= TOLERANCE
        assert len(infer(server, "grpc", prompt=["", ""], steps=[1, 2])) == 2
        assert {line.split()[2] for line in log.read_text().splitlines() if "vae" in line} == {"cpu:1"}

        other = start_job(pool, client, "other", 400)
        assert client.load()["queued"] == 2 and client.progress("other")["position"] == 0
        for job_id, job in (("other", other), ("long", long)):
            assert client.cancel(job_id)
            with pytest.raises(UnavailableError, match=r"^cancelled$"):
                job.result()
        wait_until(lambda: client.load()["requests"]["cancelled"] == 2)
        assert "with torch on cpu" in ops("status", "--url", server.url("grpc")).stdout

        # As when the package is broken by an upgrade while the server runs.
        templates, processes = shutil.copytree(configs.TEMPLATES, tmp_path / "templates"), server.processes
        (templates / "prepare/1/model.py").write_text("import a_library_that_is_gone")
        monkeypatch.setattr(configs, "TEMPLATES", templates)
        with pytest.raises(SdtritonError, match=r"ModuleNotFoundError.*a_library_that_is_gone.*\nThe old one still"):
            server.reload("sd", lambda news: None)
        server.require_alive()
        assert client.generate(PROMPT, steps=1) and server.processes == processes
