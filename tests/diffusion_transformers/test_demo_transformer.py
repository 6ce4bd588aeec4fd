"""The trained demo transformer on real Triton. Unlike a random model, it shows whether a picture is right."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from sdtriton.client import Client
from sdtriton.export.demo import DEMO_FOLDERS
from sdtriton.export.demo.reading import see
from sdtriton.export.demo.scenes import SCENES
from support import engines
from support.commands import ops, ops_in_process, serving
from support.pictures import TOLERANCE, difference, psnr
from support.tiny_transformers import TransformerOracle

pytestmark = pytest.mark.xdist_group("demo-transformer")
FOLDER = DEMO_FOLDERS["demo-transformer"]
EXPORT = ("export", "--model", "demo-transformer", "--target", "cpu", "--engine", "torch")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo-transformer")
    ops_in_process(*EXPORT, "--repository", folder)
    ops_in_process(*EXPORT, "--precision", "int8", "--name", "int8", "--repository", folder)
    return folder


@pytest.fixture(scope="module")
def running(repository):
    with serving(repository, "--max-wait", 10**6) as server:
        yield server


@pytest.mark.parametrize(("name", "shortcuts"), [("sd", {}), ("sd", {"cache_interval": 3}), ("int8", {})])
def test_it_follows_its_prompts(running, name, shortcuts):
    scenes = SCENES[::11]
    with Client(running.url("grpc"), name) as client, ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda scene: client.generate(scene.prompt, seed=1, **shortcuts), scenes)
        assert [see(result.image) for result in results] == list(scenes)


def test_it_draws_diffusers_picture_and_in_8_bits_nearly_that(running):
    request = {"prompt": SCENES[0].prompt, "seed": 1, "steps": 28, "guidance_scale": 4, "width": 96, "height": 64}
    expected = TransformerOracle("z-image", FOLDER).draw(**request)
    with Client(running.url("grpc")) as exact, Client(running.url("http"), "int8") as in_8_bits:
        assert difference(exact.generate(**request).image, expected) <= TOLERANCE
        quantized = in_8_bits.generate(**request).image
    assert difference(quantized, expected) > 0 and psnr(quantized, expected) > 30


def test_it_is_small():
    assert 0 < sum(path.stat().st_size for path in FOLDER.rglob("*")) <= 5_000_000


@pytest.mark.slow
def test_tune_searches_the_cache_interval(repository, tmp_path):
    flags = (
        "--repository",
        repository,
        "--rate",
        "60/min",
        "--p95",
        "6s",
        "--samples",
        2,
        "--search-time",
        10,
        "--json",
    )
    answer = json.loads(
        ops("tune", SCENES[0].prompt, *flags, cwd=tmp_path, env=engines.wrapped_by(engines.paced)).stdout
    )
    assert answer["verdict"] == "holds with settings" and answer["chosen"]["settings"]["cache_interval"] > 1
