"""A tiny autoencoder, tiles, OpenVINO, bf16 and int8."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import AutoencoderTiny
from PIL import Image

from sdtriton.client import Client
from sdtriton.export.demo import MODEL_FOLDER
from sdtriton.export.demo.reading import see
from sdtriton.export.demo.scenes import Scene
from sdtriton.export.errors import ExportError
from sdtriton.export.sources import SourceOptions, open_source
from sdtriton.export.targets import cpu
from sdtriton.export.tracing.differences import relative_error
from sdtriton.export.tracing.timing import describe_int8_speed
from sdtriton.hardware.errors import HardwareError
from sdtriton.model_repository.manifest_file import read_manifest, write_manifest
from sdtriton.ops.cli import ops
from sdtriton.pipeline.engines import ONNXRUNTIME, OPENVINO, openvino_engine
from sdtriton.pipeline.engines.opening import open_on_cpu, run_arrays
from sdtriton.pipeline.spec.graph_inputs import sample_inputs
from sdtriton.pipeline.spec.profiles import Shape
from sdtriton.tuning.search.quality import compare
from support.commands import serving
from support.oracle import Oracle
from support.pictures import TOLERANCE, difference, make_photo

pytestmark = pytest.mark.xdist_group("faster")

SCENE = Scene("green", "triangle", "white")
PHOTO = make_photo(104, 80)
MASK = Image.linear_gradient("L").resize(PHOTO.size).point(lambda level: 255 * (level > 128))
TASKS = [{"width": 104, "height": 80}, {"init_image": PHOTO}, {"init_image": PHOTO, "mask_image": MASK}]


def make_tiny_vae(levels=4):
    torch.manual_seed(0)
    widths, blocks = (8,) * levels, (1,) * levels
    vae = AutoencoderTiny(3, 3, widths, widths, num_encoder_blocks=blocks, num_decoder_blocks=blocks)
    for layer in vae.modules():
        # By default the signal dies on its way through, and every picture is one grey.
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight, a=1)
    return vae


@pytest.fixture(scope="module")
def served(demo_repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faster")
    repository = shutil.copytree(demo_repository, folder / "models")
    make_tiny_vae().save_pretrained(folder / "small-vae")
    for name, flags in (
        ("sd", ["--vae-tile", "64"]),
        ("fast", ["--vae", str(folder / "small-vae")]),
        ("int8", ["--precision", "int8"]),
    ):
        arguments = ["export", "--model", "demo", "--target", "cpu", "--name", name, "--repository", str(repository)]
        ops.main([*arguments, *flags], standalone_mode=False)
    # Whichever engine won here, this is the one that no other test serves.
    int8 = read_manifest(repository, "int8")
    for graph in ("unet", "unet_cached"):
        int8.graphs[graph] = replace(int8.graphs[graph], engine=OPENVINO)
    write_manifest(int8, repository)
    with serving(repository) as server:
        server.repository = repository
        yield server


def draw(server, name, **settings):
    with Client(server.url("grpc"), name) as client:
        return client.generate(SCENE.prompt, seed=2, **settings)


@pytest.mark.parametrize("task", TASKS, ids=["text", "photo", "mask"])
@pytest.mark.slow
def test_a_tiny_autoencoder_matches_diffusers(served, task):
    picture = draw(served, "fast", steps=6, **task).image
    assert np.asarray(picture)[-20:].std() > 10
    expected = Oracle(MODEL_FOLDER, vae=make_tiny_vae()).draw(SCENE.prompt, seed=2, steps=6, **task)
    assert difference(picture, expected) <= TOLERANCE


@pytest.mark.parametrize("task", TASKS, ids=["text", "photo", "mask"])
@pytest.mark.slow
def test_tiles_are_those_of_diffusers(served, task):
    oracle, result = Oracle(MODEL_FOLDER), draw(served, "sd", steps=6, **task)
    oracle.pipeline.vae.enable_tiling()
    assert difference(result.image, oracle.draw(SCENE.prompt, seed=2, steps=6, **task)) <= TOLERANCE
    assert ["tiles of 64 px" in warning for warning in result.info["warnings"]] == [True]


@pytest.mark.slow
def test_an_image_that_fits_in_a_tile_is_whole(served):
    assert draw(served, "sd", steps=2).info["warnings"] == []


@pytest.mark.parametrize("optimisations", [{}, {"guidance_cutoff": 0.5, "cache_interval": 3}])
@pytest.mark.slow
def test_int8_gives_nearly_the_same_image(served, optimisations):
    picture, exact = (draw(served, name, **optimisations).image for name in ("int8", "sd"))
    assert see(picture) == SCENE and 25 < compare(picture, exact).psnr < 60


@pytest.mark.slow
def test_int8_records_its_error_and_takes_a_third_of_the_space(served):
    int8, exact = (read_manifest(served.repository, name).graphs for name in ("int8", "sd"))
    assert [record.precision for record in int8.values()] == ["fp32", "int8", "int8", "fp32", "fp32"]
    assert 0.001 < int8["unet"].error < 0.05
    assert int8["unet"].files["model.onnx.data"]["size"] < 0.5 * exact["unet"].files["model.onnx.data"]["size"]


def test_export_says_when_int8_is_no_faster():
    assert describe_int8_speed(1, 2, "fp32") == "int8 runs 2.0 times as fast as fp32 here"
    assert "no faster than fp32 here (1.05 times" in describe_int8_speed(1, 1.05, "fp32")


@pytest.mark.parametrize(("precision", "least", "most"), [("fp32", 0, 1e-5), ("bf16", 1e-4, 0.03)])
def test_openvino_computes_in_the_precision_that_it_is_given(demo_repository, precision, least, most):
    if precision == "bf16" and not openvino_engine.cpu_has_bf16():
        pytest.skip("this CPU has no bf16")
    folder = demo_repository / "sd_unet"
    inputs = sample_inputs("unet", Shape(2, 11, 8, 1), read_manifest(demo_repository, "sd").architecture)
    output = run_arrays(open_on_cpu(OPENVINO, "unet", folder, precision), inputs)["output"]
    assert (
        least <= relative_error(output, run_arrays(open_on_cpu(ONNXRUNTIME, "unet", folder), inputs)["output"]) < most
    )


def test_bf16_is_refused_on_a_cpu_without_it(monkeypatch):
    monkeypatch.setattr(openvino_engine, "cpu_has_bf16", lambda: False)
    with pytest.raises(HardwareError, match="no bf16 instructions"):
        cpu.TARGET.require_builder("auto", "bf16")


def test_openvinos_telemetry_is_never_loaded():
    code = "import sys, sdtriton.pipeline.engines.openvino_engine as it; it.cpu_has_bf16(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "openvino" in loaded and not [module for module in loaded if "telemetry" in module]


def test_a_vae_that_does_not_suit_is_named(tmp_path):
    make_tiny_vae(levels=3).save_pretrained(tmp_path / "shallow")
    (tmp_path / "empty").mkdir()
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/config.json").write_text(json.dumps({"_class_name": "AutoencoderTiny"}))
    for vae, words in (
        (tmp_path / "shallow", "needs latents of 4 channels at 1/8 size, and shallow has 4 channels at 1/4"),
        (tmp_path / "empty", "its config.json is missing"),
        (tmp_path / "bare", "no .safetensors weights"),
        (tmp_path / "absent", "There is no folder"),
        (MODEL_FOLDER / "unet", "is a UNet2DConditionModel"),
    ):
        with pytest.raises(ExportError, match=words):
            open_source("demo", SourceOptions(vae=str(vae)))
    assert open_source("demo", SourceOptions(vae=str(MODEL_FOLDER))).digest("vae") == open_source("demo").digest("vae")
