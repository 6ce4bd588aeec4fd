"""Real engines, built by TensorRT-RTX with no GPU. They can't be run, so ONNX Runtime stands in for that part."""

import json
import os
import shutil
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import tensorrt_rtx_bindings as trt

from sdtriton.export.build import build_pipeline
from sdtriton.export.errors import ExportError
from sdtriton.export.gpu import engines
from sdtriton.export.gpu.builder import build_plan
from sdtriton.export.gpu.check import check_engine
from sdtriton.export.target import STOCK_CONFIG, HardwareError
from sdtriton.export.targets import cuda
from sdtriton.ops.cli import ops
from sdtriton.pipeline.engines import CPU, open_engine
from sdtriton.pipeline.models.architecture import COMMON_GRAPHS
from sdtriton.pipeline.spec.manifest import EMBEDDED_CONFIG, GRAPH_FILE, PLAN_FILE, Manifest
from support.gpus import L4, T4, pretend_gpus
from support.programs import run

pytestmark = [pytest.mark.xdist_group("build"), pytest.mark.filterwarnings("ignore:.*no-ops in TensorRT-RTX")]


def pretend_a_gpu_machine(monkeypatch):
    def open_on_the_cpu(engine, graph, folder):
        opened = open_engine(CPU, graph, folder)
        opened.scratch_sizes = [10**9, 2 * 10**9]
        return opened

    pretend_gpus(monkeypatch, L4)
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setattr(engines, "open_engine", open_on_the_cpu)


@pytest.fixture(scope="module")
def built(cuda_repository, tmp_path_factory):
    repository = shutil.copytree(cuda_repository, tmp_path_factory.mktemp("built") / "models")
    with pytest.MonkeyPatch.context() as monkeypatch:
        pretend_a_gpu_machine(monkeypatch)
        ops.main(["build", "--repository", str(repository)], standalone_mode=False)
    return repository


@pytest.fixture
def repository(built, tmp_path, monkeypatch):
    pretend_a_gpu_machine(monkeypatch)
    return shutil.copytree(built, tmp_path / "models")


@pytest.fixture
def rebuilt(monkeypatch):
    """Notes which plans are built again, without waiting for TensorRT."""
    graphs = []

    def note(trt, graph, profiles, plan, timing_cache, say):
        graphs.append(plan.parents[1].name.partition("_")[2])
        plan.write_bytes(b"another plan")

    monkeypatch.setattr(engines, "build_plan", note)
    monkeypatch.setattr(engines, "check_engine", lambda *arguments: 0.0)
    return graphs


def contents(repository):
    return {path: path.read_bytes() for path in repository.glob("[!.]*/**/*") if path.is_file()}


def place(repository, **backends):
    return cuda.TARGET.place(Manifest.read(repository, "sd"), repository, backends)


def test_every_graph_builds(built):
    manifest = Manifest.read(built, "sd")
    for graph in COMMON_GRAPHS:
        plan = manifest.plans[graph]
        assert (plan.gpu, plan.tensorrt) == ("NVIDIA L4 (compute capability 8.9)", trt.__version__)
        assert (built / f"sd_{graph}" / PLAN_FILE).stat().st_size == plan.size > 50_000
    assert len(list(built.glob(".timing-cache-*"))) == 1


def break_an_operator(nodes):
    next(node for node in nodes if node.op_type == "Softmax").op_type = "Hardmin"


def break_a_type(nodes):
    cast = next(node for node in nodes if node.op_type == "Cast" and node.input[0] == "latents")
    cast.attribute[-1].i = onnx.TensorProto.FLOAT


@pytest.mark.parametrize(
    ("break_graph", "shapes", "words"),
    [
        (break_an_operator, None, "could not read.*Plugin not found"),
        (break_a_type, None, "could not (read|build).*type"),
        (None, [(1, 4, 8, 8), (1, 4, 4, 4), (1, 4, 16, 16)], "could not take a profile"),
        (None, [(1, 5, 8, 8)] * 3, "could not build"),
    ],
    ids=["an unknown operator", "mixed types", "a profile out of order", "a profile with wrong channels"],
)
def test_what_is_broken_on_purpose_fails(cuda_repository, tmp_path, break_graph, shapes, words):
    folder = shutil.copytree(cuda_repository / "sd_vae_decoder", tmp_path / "sd_vae_decoder")
    if break_graph:
        model = onnx.load(folder / GRAPH_FILE, load_external_data=False)
        break_graph(model.graph.node)
        (folder / GRAPH_FILE).write_bytes(model.SerializeToString())
    profiles = [{"latents": shapes or [(1, 4, 8, 8)] * 3}]
    with pytest.raises(ExportError, match=words):
        build_plan(trt, folder / GRAPH_FILE, profiles, folder / PLAN_FILE, tmp_path / "cache", print)
    assert not (folder / PLAN_FILE).exists()


def test_only_a_damaged_plan_is_built_again_even_with_a_damaged_timing_cache(repository):
    plan = repository / "sd_text_encoder" / PLAN_FILE
    plan.write_bytes(bytes(plan.stat().st_size))
    next(repository.glob(".timing-cache-*")).write_bytes(b"not a cache")
    progress = []
    build_pipeline(repository, "sd", progress.append)
    assert sum("engine up to date" in line for line in progress) == len(COMMON_GRAPHS) - 1
    assert any(plan.read_bytes())


def test_export_keeps_the_plans_whose_graph_and_profiles_hold(repository, rebuilt):
    export = ["export", "--model", "demo", "--repository", str(repository)]
    ops.main([*export, "--defer-build"], standalone_mode=False)
    ops.main([*export, "--name", "twin"], standalone_mode=False)
    assert rebuilt == []
    ops.main([*export, "--max-batch", "5"], standalone_mode=False)
    assert "unet" in rebuilt and "text_encoder" not in rebuilt
    assert (repository / "twin_unet" / PLAN_FILE).read_bytes() != b"another plan"


@pytest.mark.parametrize("change", ["gpu", "tensorrt"])
def test_a_plan_from_elsewhere_is_named_and_the_named_command_cures_it(repository, rebuilt, monkeypatch, change):
    if change == "gpu":
        pretend_gpus(monkeypatch, T4)
    else:
        monkeypatch.setattr(trt, "__version__", "99.0.0.1")
    words = {"gpu": "built for NVIDIA L4 .* this is Tesla T4", "tensorrt": "built by TensorRT 1.* this is 99.0.0.1"}
    with pytest.raises(HardwareError, match=f"{words[change]}.*; run `ops build --repository {repository}`"):
        place(repository)
    build_pipeline(repository, "sd", print)
    assert rebuilt == list(COMMON_GRAPHS)
    assert place(repository).config == EMBEDDED_CONFIG


def test_a_plan_that_is_missing_or_cut_short_is_named(repository, cuda_repository):
    with pytest.raises(HardwareError, match="not built yet; run `ops build"):
        place(cuda_repository)
    os.truncate(repository / "sd_unet" / PLAN_FILE, 10)
    with pytest.raises(HardwareError, match=r"sd_unet/1/model\.plan is incomplete; run `ops build"):
        place(repository)


def test_tritons_own_backend_is_used_when_it_can_load_the_plans(repository, monkeypatch):
    assert place(repository, tensorrt=trt.__version__).config == STOCK_CONFIG
    config, description = place(repository, tensorrt="10.0.0.1")
    assert config == EMBEDDED_CONFIG and "has TensorRT 10.0.0.1" in description
    pretend_gpus(monkeypatch, replace(L4, memory=12 * 10**9))
    config, description = place(repository, tensorrt=trt.__version__)
    assert config == EMBEDDED_CONFIG and "would need 15." in description
    pretend_gpus(monkeypatch, replace(L4, memory=6 * 10**9))
    with pytest.raises(HardwareError, match=r"needs 10\.\d GB .* smaller --max-size"):
        place(repository)


def test_an_engine_that_fails_its_check_leaves_the_old_plans(repository, monkeypatch):
    def refuse(*arguments):
        raise ExportError("wrong")

    before = contents(repository)
    pretend_gpus(monkeypatch, T4)
    monkeypatch.setattr(engines, "check_engine", refuse)
    with pytest.raises(ExportError, match="wrong"):
        build_pipeline(repository, "sd", print)
    assert contents(repository) == before
    assert json.loads(before[repository / "sd/manifest.json"])["plans"]


INTERRUPTED_BUILD = """
import pathlib, signal, sys, threading, time
import tensorrt_rtx_bindings as trt
from sdtriton.export.gpu import builder, engines
from sdtriton.pipeline.spec.manifest import GRAPH_FILE, Manifest

def interrupt_once_building():
    while not any(thread.name.startswith("tensorrt") for thread in threading.enumerate()):
        time.sleep(0.05)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
repository, folder = pathlib.Path(sys.argv[1]), pathlib.Path()
profiles = engines.input_ranges("unet", Manifest.read(repository, "sd"))
threading.Thread(target=interrupt_once_building, daemon=True).start()
try:
    builder.build_plan(trt, repository / "sd_unet" / GRAPH_FILE, profiles, folder / "plan", folder / "cache", print)
except KeyboardInterrupt:
    print("interrupted")
"""


def test_ctrl_c_ends_a_build(cuda_repository, tmp_path):
    assert run(sys.executable, "-c", INTERRUPTED_BUILD, cuda_repository, cwd=tmp_path) == "interrupted\n"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda output: 1.05 * output, "differs from the CPU by 0.05"),
        (lambda output: output[..., ::-1] if output.shape[2] == 104 else output, "differs from the CPU"),
        (lambda output: output * (np.nan if output.shape[3] == 256 else 1), "gives NaN.*--precision fp32"),
    ],
    ids=["a little off", "wrong in the last profile alone", "NaN at a largest shape alone"],
)
def test_the_check_after_a_build(cuda_repository, fault, words):
    class Enlarger:
        def __init__(self, fault):
            self.run = lambda inputs: {"output": fault(inputs["latents"].repeat(8, 2).repeat(8, 3))}

    manifest, sound = Manifest.read(cuda_repository, "sd"), Enlarger(lambda output: output)
    assert check_engine("vae_decoder", sound, sound, manifest) == 0
    with pytest.raises(ExportError, match=words):
        check_engine("vae_decoder", Enlarger(fault), sound, manifest)


@pytest.mark.slow
def test_int8_builds_and_is_timed_against_fp16(repository, monkeypatch, capsys):
    open_on_the_cpu = engines.open_engine

    def open_twin_too(engine, graph, folder):
        return open_on_the_cpu(engine, graph, folder if (folder / GRAPH_FILE).exists() else repository / "sd_unet")

    monkeypatch.setattr(engines, "open_engine", open_twin_too)
    export = ["export", "--model", "demo", "--precision", "int8", "--name", "small", "--repository", str(repository)]
    ops.main(export, standalone_mode=False)
    progress = capsys.readouterr().err
    assert "than fp16 here" in progress or "as fast as fp16 here" in progress
    small, usual = (Manifest.read(repository, name) for name in ("small", "sd"))
    assert small.graphs["unet"].error < 0.05 and small.plans["unet_cached"].size > 50_000
    assert small.plans["unet"].sha256 != usual.plans["unet"].sha256
    assert small.plans["vae_decoder"] == usual.plans["vae_decoder"]
