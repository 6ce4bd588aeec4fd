"""`make test-gpu`: the demo model, built for this machine's GPU and served, with diffusers on the CPU as the oracle."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sdtriton.client import Client
from sdtriton.export.demo import MODEL_FOLDER
from sdtriton.export.demo.reading import see
from sdtriton.export.demo.scenes import SCENES
from sdtriton.model_repository.manifest_file import read_manifest
from support.commands import ops, serving
from support.oracle import Oracle
from support.pictures import make_mask, psnr

LEAST_PSNR = 30
PROMPT = "a red circle on a blue background"


@pytest.fixture(scope="module", params=["torch", "tensorrt", "onnxruntime"])
def repository(request, tmp_path_factory):
    """Each step as users take it. `ops build` checks every engine against the CPU, and for NaN."""
    folder = tmp_path_factory.mktemp(request.param) / "models"
    flags = ["--target", "cuda", "--engine", request.param]
    if request.param != "torch":
        flags.append("--defer-build")
    ops("export", "--model", "demo", *flags, "--repository", folder)
    print(ops("build", "--repository", folder).stderr)
    return folder


@pytest.fixture(scope="module")
def client(repository):
    with serving(repository) as server, Client(server.url("grpc")) as connected:
        yield connected


@pytest.fixture(scope="module")
def oracle():
    return Oracle(MODEL_FOLDER)


def test_it_runs_on_the_gpu(repository, client):
    print(ops("doctor", "--repository", repository).stdout)
    assert client.status()["pipelines"]["sd"]["runs_on"] == "cuda"


def test_no_graph_fell_back_to_pytorch(repository):
    """The other tests would pass all the same."""
    graphs = read_manifest(repository, "sd").graphs
    assert {graph: record.fallback_reason for graph, record in graphs.items() if record.fallback_reason} == {}


def test_serving_a_model_builds_what_was_deferred(tmp_path):
    ops("export", "--model", "demo", "--target", "cuda", "--defer-build", "--repository", tmp_path)
    with serving(tmp_path, "--model", "demo") as server, Client(server.url("grpc")) as connected:
        assert see(connected.generate(PROMPT, seed=1).image) == ("red", "circle", "blue")


def test_a_second_build_builds_nothing(repository):
    assert "building for" not in ops("build", "--repository", repository).stderr


def test_it_draws_the_demos_prompts_in_changing_batches(client):
    def draw(seed):
        return see(client.generate(SCENES[seed].prompt, seed=seed, steps=25 + seed % 10).image)

    with ThreadPoolExecutor(8) as pool:
        seen = list(pool.map(draw, range(len(SCENES))))
    assert sum(picture == scene for picture, scene in zip(seen, SCENES, strict=True)) >= 0.95 * len(SCENES)


@pytest.mark.parametrize("size", [(64, 64), (128, 72), (72, 128)], ids=["common", "wide", "tall"])
@pytest.mark.parametrize("task", ["text", "photo", "mask"])
def test_parity_in_each_profile(client, oracle, size, task):
    request = {"width": size[0], "height": size[1]}
    if task != "text":
        request = {"init_image": oracle.draw(SCENES[0].prompt, seed=0, **request), "strength": 0.8}
    if task == "mask":
        request["mask_image"] = make_mask(*size)
    decibels = psnr(client.generate(PROMPT, seed=1, **request).image, oracle.draw(PROMPT, seed=1, **request))
    print(f"{decibels:.1f} dB against diffusers in fp32")
    assert decibels >= LEAST_PSNR


def test_parity_with_a_cache_interval(client, oracle):
    request = {"seed": 1, "steps": 12, "scheduler": "euler"}
    with oracle.shortcuts(guided_calls=12, interval=3):
        expected = oracle.draw(PROMPT, **request)
    assert psnr(client.generate(PROMPT, cache_interval=3, **request).image, expected) >= LEAST_PSNR


@pytest.mark.parametrize("size", [(1, 1), (256, 64), (64, 256), (127, 129)])
def test_the_limits_with_the_longest_prompt(client, size):
    assert client.generate("red " * 600, width=size[0], height=size[1], steps=3).image.size == size
