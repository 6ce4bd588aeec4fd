"""Every family and adapter: served by real Triton, and built in fp16 by TensorRT-RTX, which needs no GPU."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import tensorrt_rtx_bindings

from sdtriton.client import Client
from sdtriton.export.demo import MODEL_FOLDER
from sdtriton.export.targets.cuda.builder import build_plan, input_ranges
from sdtriton.model_repository.manifest_file import read_manifest
from sdtriton.pipeline.spec.manifest import GRAPH_FILE
from support.cases import CASES, CONTROL, INIT_IMAGE, Prepared
from support.commands import ops, serving
from support.families import add_safety_checker
from support.pictures import TOLERANCE, difference, psnr


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Into one repository, so that graphs are shared. Returns another, with only this pipeline."""
    shared = tmp_path_factory.mktemp("shared")

    def run(name, *flags):
        ops("export", *flags, "--name", name, "--repository", shared)
        alone = tmp_path_factory.mktemp(name)
        for model in (shared / name, *shared.glob(f"{name}_*")):
            shutil.copytree(model, alone / model.name)
        return alone

    return run


def draw_all(repository, name, prepared, *flags):
    with (
        serving(repository, *flags) as server,
        Client(server.url("grpc"), name) as client,
        ThreadPoolExecutor(9) as pool,
    ):
        return list(pool.map(lambda request: client.generate(prepared.prompt, **request).image, prepared.requests()))


def build_all(repository, name, folder):
    manifest = read_manifest(repository, name)
    for graph in manifest.graphs:
        path, plan = repository / f"{name}_{graph}" / GRAPH_FILE, folder / graph
        build_plan(tensorrt_rtx_bindings, path, input_ranges(graph, manifest), plan, folder / "cache", print)
        assert plan.stat().st_size > 10_000
    return {graph: record.precision for graph, record in manifest.graphs.items()}


@pytest.mark.parametrize("name", CASES)
def test_it_matches_diffusers(name, export, made_once):
    prepared = Prepared(name, made_once)
    pictures = draw_all(export(name, *prepared.flags, "--target", "cpu"), name, prepared)
    for request, picture in zip(prepared.requests(), pictures, strict=True):
        assert difference(picture, prepared.draw(**request)) <= TOLERANCE, request


@pytest.mark.parametrize("name", CASES)
def test_its_fp16_graphs_build(name, export, made_once, tmp_path):
    flags = (*Prepared(name, made_once).flags, "--target", "cuda", "--defer-build")
    precisions = build_all(export(f"{name}-gpu", *flags), f"{name}-gpu", tmp_path)
    in_fp32 = [graph for graph, precision in precisions.items() if precision != "fp16"]
    assert in_fp32 == (["vae_encoder", "vae_decoder"] if CASES[name].family.startswith("sdxl") else [])


def test_the_safety_checkers_fp16_graph_builds(export, tmp_path):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(MODEL_FOLDER)
    add_safety_checker(pipeline, INIT_IMAGE, CONTROL)
    pipeline.save_pretrained(tmp_path / "model")
    repository = export("screened", "--model", tmp_path / "model", "--target", "cuda", "--defer-build")
    assert build_all(repository, "screened", tmp_path)["safety_checker"] == "fp16"


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("sdxl-adapted", ("--target", "cuda", "--defer-build")),
        ("sdxl-adapted", ("--target", "cpu", "--engine", "openvino")),
        ("pix2pix", ("--target", "cpu", "--precision", "int8")),
        ("sdxl-inpainting", ("--target", "cpu", "--precision", "int8")),
    ],
)
def test_other_engines_and_precisions_come_close(name, flags, export, made_once):
    prepared = Prepared(name, made_once)
    pictures = draw_all(export("other", *prepared.flags, *flags), "other", prepared, "--allow-cpu")
    ratios = [psnr(p, prepared.draw(**request)) for request, p in zip(prepared.requests(), pictures, strict=True)]
    print(f"{name} {' '.join(flags)}: {min(ratios):.1f} dB at least")
    assert min(ratios) > (20 if "int8" in flags else 40)
