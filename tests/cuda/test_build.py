"""Real engines, built by TensorRT-RTX with no GPU. They can't be run, so ONNX Runtime stands in for that part."""

import json
import os
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import tensorrt_rtx_bindings as trt

from sdtriton.export.build import build_pipeline
from sdtriton.export.errors import ExportError, GraphError
from sdtriton.export.passes.editing import attributes_of, read_graph, write_graph
from sdtriton.export.targets.cuda import engines
from sdtriton.export.targets.cuda.builder import build_plan
from sdtriton.export.targets.cuda.check import check_engine, open_reference
from sdtriton.export.tracing.checking_engine import CheckingEngine
from sdtriton.hardware import gpus
from sdtriton.hardware.errors import HardwareError
from sdtriton.model_repository.manifest_file import read_manifest
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.engines.opening import open_engines
from sdtriton.pipeline.generation import generate
from sdtriton.pipeline.spec.manifest import GRAPH_FILE, PLAN_FILE
from sdtriton.supervisor.placement import place_on_target
from support.builds import open_on_the_cpu, pretend_a_gpu_machine
from support.commands import ops_in_process
from support.gpus import L4, T4, pretend_gpus
from support.pictures import psnr
from support.programs import run

pytestmark = [pytest.mark.xdist_group("build"), pytest.mark.filterwarnings("ignore:.*no-ops in TensorRT-RTX")]

GRAPHS = ["text_encoder", "unet", "unet_cached", "vae_encoder", "vae_decoder"]


@pytest.fixture(scope="module")
def built(cuda_repository, made_once):
    def build(repository):
        shutil.copytree(cuda_repository, repository)
        with pytest.MonkeyPatch.context() as monkeypatch:
            pretend_a_gpu_machine(monkeypatch)
            ops_in_process("build", "--repository", repository)

    return made_once("built", build)


@pytest.fixture
def repository(built, tmp_path, monkeypatch):
    pretend_a_gpu_machine(monkeypatch)
    return shutil.copytree(built, tmp_path / "models")


class Builds(list):
    """Records which plans are built, without waiting for TensorRT. A graph in `failures` raises its error instead."""

    def __init__(self):
        self.failures = {}

    def __call__(self, trt, graph, profiles, plan, *_):
        self.append(plan.parents[1].name.partition("_")[2])
        if self[-1] in self.failures:
            raise self.failures[self[-1]]
        plan.write_bytes(b"another plan")


@pytest.fixture
def rebuilt(monkeypatch):
    monkeypatch.setattr(engines, "build_plan", builds := Builds())
    monkeypatch.setattr(engines, "check_engine", lambda *arguments: 0.0)
    return builds


def contents(repository):
    return {path: path.read_bytes() for path in repository.glob("[!.]*/**/*") if path.is_file()}


def place(repository):
    return place_on_target(read_manifest(repository, "sd"), repository)


def export(repository, *flags):
    ops_in_process("export", "--model", "demo", "--repository", repository, *flags)
    return read_manifest(repository, "sd")


def damage(repository, graph, change):
    path = repository / f"sd_{graph}" / GRAPH_FILE
    model = read_graph(path)
    change(model.graph.node)
    write_graph(model, path)
    (repository / f"sd_{graph}" / PLAN_FILE).unlink()


def test_every_graph_builds(built):
    manifest = read_manifest(built, "sd")
    for graph in GRAPHS:
        plan = manifest.plans[graph]
        assert (plan.gpu, plan.tensorrt) == ("NVIDIA L4 (compute capability 8.9)", trt.__version__)
        assert (built / f"sd_{graph}" / PLAN_FILE).stat().st_size == plan.size > 50_000
        # Two computations, and not one twice.
        assert 0 < plan.error < 0.01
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
    with pytest.raises(GraphError, match=words):
        build_plan(trt, folder / GRAPH_FILE, profiles, folder / PLAN_FILE, tmp_path / "cache", print)
    assert not list((folder / PLAN_FILE).parent.glob("model.p[la]*"))


def test_only_a_damaged_plan_is_built_again_even_with_a_damaged_timing_cache(repository):
    plan = repository / "sd_text_encoder" / PLAN_FILE
    plan.write_bytes(bytes(plan.stat().st_size))
    next(repository.glob(".timing-cache-*")).write_bytes(b"not a cache")
    progress = []
    build_pipeline(repository, "sd", progress.append)
    assert sum("engine up to date" in line for line in progress) == len(GRAPHS) - 1
    assert any(plan.read_bytes())


def test_export_keeps_the_plans_whose_graph_and_profiles_hold(repository, rebuilt):
    export(repository, "--defer-build")
    export(repository, "--name", "twin")
    assert rebuilt == []
    export(repository, "--max-batch", 5)
    assert "unet" in rebuilt and "text_encoder" not in rebuilt
    assert (repository / "twin_unet" / PLAN_FILE).read_bytes() != b"another plan"


@pytest.mark.parametrize("change", ["gpu", "tensorrt"])
def test_a_plan_from_elsewhere_is_named_and_the_named_command_fixes_it(repository, rebuilt, monkeypatch, change):
    if change == "gpu":
        pretend_gpus(monkeypatch, T4)
    else:
        monkeypatch.setattr(trt, "__version__", "99.0.0.1")
    words = {"gpu": "built for NVIDIA L4 .* this is Tesla T4", "tensorrt": "built by TensorRT 1.* this is 99.0.0.1"}
    with pytest.raises(HardwareError, match=f"{words[change]}.*; run `ops build --repository {repository}`"):
        place(repository)
    build_pipeline(repository, "sd", print)
    assert rebuilt == GRAPHS
    assert place(repository).devices == ("cuda:0",)


def test_a_plan_that_is_missing_or_cut_short_is_named(repository, cuda_repository):
    with pytest.raises(HardwareError, match="not built yet; run `ops build"):
        place(cuda_repository)
    os.truncate(repository / "sd_unet" / PLAN_FILE, 10)
    with pytest.raises(HardwareError, match=r"sd_unet/1/model\.plan is incomplete; run `ops build"):
        place(repository)


def test_the_same_export_changes_nothing_while_its_pipeline_is_served(repository, rebuilt, monkeypatch):
    pretend_gpus(monkeypatch, L4, used=L4.memory - 10**9)
    first = export(repository, "--max-size", "1024x1024")
    before = contents(repository)
    rebuilt.clear()
    pretend_gpus(monkeypatch, L4, used=L4.memory - first.memory.budget_bytes + first.memory.gpu_bytes)
    assert export(repository, "--max-size", "1024x1024") == first
    assert first.limits.vae_tile or first.torch_past_profiles, "the budget played no part"
    assert rebuilt == [] and contents(repository) == before


def test_a_smaller_card_gets_a_new_plan_before_anything_is_built(repository, rebuilt, monkeypatch):
    planned = read_manifest(repository, "sd")
    pretend_gpus(monkeypatch, replace(T4, memory=int((planned.memory.gpu_bytes - 10**6) / 0.95)))
    progress = []
    built = build_pipeline(repository, "sd", progress.append)
    assert "too much for this GPU, so the plan changes" in progress[0]
    assert built.profiles != planned.profiles and built.memory.gpu_bytes < planned.memory.gpu_bytes

    rebuilt.clear()
    pretend_gpus(monkeypatch, replace(L4, memory=5 * 10**8))
    with pytest.raises(ExportError, match=r"too much for this GPU.*needs at least 0\.6 GB"):
        build_pipeline(repository, "sd", print)
    assert rebuilt == []


def shift_a_convolution(nodes):
    """It still builds and runs, but one layer's output is a pixel out of place."""
    *_, layer, _ = (node for node in nodes if node.op_type == "Conv" and attributes_of(node)["pads"] == [1] * 4)
    next(attribute for attribute in layer.attribute if attribute.name == "pads").ints[:] = [1, 2, 1, 0]


@pytest.mark.parametrize(
    ("graph", "change", "words"),
    [("vae_decoder", break_an_operator, "could not read"), ("unet_cached", shift_a_convolution, "is off by")],
    ids=["it can't be built", "it misses its check"],
)
def test_pytorch_runs_a_graph_that_is_damaged(repository, demo, capsys, graph, change, words):
    damage(repository, graph, change)
    ops_in_process("build", "--repository", repository)
    manifest = read_manifest(repository, "sd")
    assert {name for name, record in manifest.graphs.items() if record.engine != "tensorrt"} == {graph}
    assert words in manifest.graphs[graph].fallback_reason and graph not in manifest.plans
    assert f"Note: PyTorch runs the {graph}" in capsys.readouterr().err
    assert words in (repository / "sd/config.pbtxt").read_text()
    assert "TensorRT and PyTorch" in place(repository).description

    request = {"prompt": "a red circle", "seed": 1, "steps": 4, "cache_interval": 2}
    picture = generate(demo.job(**request), manifest, open_engines(manifest, repository, Device()), Device())
    assert psnr(picture, demo.draw(**request)) > 40


def test_a_build_that_failed_is_tried_again_only_on_request_or_elsewhere(repository, rebuilt, monkeypatch):
    pretend_gpus(monkeypatch, T4)
    rebuilt.failures["unet"] = GraphError("No kernel", "")
    first = export(repository)
    assert first.engine == "torch" and rebuilt == GRAPHS
    rebuilt.clear()
    assert export(repository) == first == build_pipeline(repository, "sd", print) and rebuilt == []
    build_pipeline(repository, "sd", print, retry=True)
    assert rebuilt == ["unet"]

    rebuilt.failures.clear()
    monkeypatch.setattr(trt, "__version__", "99.0.0.1")
    rebuilt_manifest = build_pipeline(repository, "sd", print)
    assert rebuilt_manifest.engine == "tensorrt" and not rebuilt_manifest.graphs["unet"].fallback_reason


def test_an_engine_that_needs_more_memory_than_is_available_is_not_kept(repository, rebuilt, monkeypatch):
    def open_greedily(engine, graph, *others):
        opened = open_on_the_cpu(engine, graph, *others)
        opened.binder.scratch_sizes = [{"unet": 5 * 10**9, "vae_decoder": 50 * 10**9}.get(graph, 1)]
        return opened

    pretend_gpus(monkeypatch, T4)
    monkeypatch.setattr(engines, "open_on_gpu", open_greedily)
    manifest = build_pipeline(repository, "sd", print)
    assert "needs 50.0 GB of scratch memory" in manifest.graphs["vae_decoder"].fallback_reason
    assert manifest.engine == "tensorrt" and 5.6e9 < manifest.memory.gpu_bytes < 6e9


@pytest.mark.parametrize("stop", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_finished_engines_outlive_a_build_that_is_stopped(repository, rebuilt, monkeypatch, stop):
    before = contents(repository)
    pretend_gpus(monkeypatch, T4)
    rebuilt.failures["vae_encoder"] = stop
    with pytest.raises((KeyboardInterrupt, ExportError)):
        build_pipeline(repository, "sd", print)
    assert contents(repository) == before

    rebuilt.clear()
    rebuilt.failures.clear()
    assert export(repository).plans.keys() == set(GRAPHS)
    assert rebuilt == ["vae_encoder", "vae_decoder"] and not (repository / ".finished").exists()


def test_a_gpu_that_others_have_filled_is_no_reason_to_fall_back(repository, rebuilt, monkeypatch):
    pretend_gpus(monkeypatch, T4)
    monkeypatch.setattr(gpus, "free_memory", lambda index: 3 * 10**8 if rebuilt else T4.memory)
    rebuilt.failures["unet"] = GraphError("Out of memory", "")
    with pytest.raises(ExportError, match=r"Out of memory. The GPU has only 0\.3 GB free"):
        build_pipeline(repository, "sd", print)
    rebuilt.failures.clear()
    pretend_gpus(monkeypatch, T4)
    assert build_pipeline(repository, "sd", print).engine == "tensorrt"


def test_after_a_cuda_fault_the_next_run_goes_on(repository, rebuilt, monkeypatch):
    pretend_gpus(monkeypatch, T4)
    rebuilt.failures["unet"] = GraphError("An illegal memory access", "")
    with monkeypatch.context() as patch:
        patch.setattr(Device, "has_faulted", lambda self: True)
        with pytest.raises(ExportError, match="can use the GPU no more"):
            build_pipeline(repository, "sd", print)
    assert build_pipeline(repository, "sd", print).graphs["unet"].fallback_reason == "An illegal memory access"
    assert rebuilt == GRAPHS


def test_a_pipeline_of_the_first_release_builds_but_has_nothing_to_fall_back_on(repository, monkeypatch):
    path = repository / "sd/manifest.json"
    stored = json.loads(path.read_text())
    for key in ("weights", "memory", "torch_past_profiles"):
        del stored[key]
    for key in ("kind", "clip_skip"):
        del stored["architecture"][key]
    stored["architecture"] |= {"pooled_width": 0, "zeros_for_no_negative": False}
    path.write_text(json.dumps({**stored, "format_version": 1}))
    shutil.rmtree(repository / "sd_denoise/1/weights")
    (repository / "sd_text_encoder" / PLAN_FILE).unlink()
    assert build_pipeline(repository, "sd", print).plans.keys() == set(GRAPHS) and place(repository).on_gpu

    damage(repository, "vae_decoder", break_an_operator)
    before = contents(repository)
    with pytest.raises(ExportError, match=r"could not read.*try --engine torch"):
        build_pipeline(repository, "sd", print)
    assert contents(repository) == before


def test_tensorrts_warnings_are_shown_once_each(cuda_repository, tmp_path):
    reported, profiles = [], [{"token_ids": [(1, 77)] * 3}] * 2
    build_plan(
        trt,
        cuda_repository / "sd_text_encoder" / GRAPH_FILE,
        profiles,
        tmp_path / "plan",
        tmp_path / "cache",
        reported.append,
    )
    assert len(reported) == len(set(reported)) and any(
        line.startswith("TensorRT warns:") and "token_ids" in line for line in reported
    )


INTERRUPTED_BUILD = """
import pathlib, signal, sys, threading, time
import tensorrt_rtx_bindings as trt
from sdtriton.export.targets.cuda import builder
from sdtriton.model_repository.manifest_file import read_manifest
from sdtriton.pipeline.spec.manifest import GRAPH_FILE

def interrupt_once_building():
    while not any(thread.name.startswith("tensorrt") for thread in threading.enumerate()):
        time.sleep(0.05)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
repository, folder = pathlib.Path(sys.argv[1]), pathlib.Path()
profiles = builder.input_ranges("unet", read_manifest(repository, "sd"))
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
        (lambda output: 1.05 * output, "output is off by 0.05"),
        (lambda output: output.flip(3) if len(output) > 2 else output, "output is off by"),
        (lambda output: output * 2 if output.shape[1] > 4 else output, "features is off by 1"),
        (lambda output: output * (np.nan if output.shape[3] == 32 else 1), "gives NaN.*--precision fp32"),
    ],
    ids=["a little off", "wrong in batches alone", "wrong features alone", "NaN at a largest shape alone"],
)
def test_the_check_after_a_build(cuda_repository, fault, words):
    manifest, sound = read_manifest(cuda_repository, "sd"), CheckingEngine(cuda_repository / "sd_unet" / GRAPH_FILE)
    faulty = SimpleNamespace(run=lambda *call: {name: fault(output) for name, output in sound.run(*call).items()})
    with pytest.raises(GraphError, match=words):
        check_engine("unet", faulty, open_reference("unet", manifest, cuda_repository), manifest, Device())


@pytest.mark.slow
def test_int8_builds_and_is_timed_against_fp16(repository, monkeypatch, capsys):
    def open_twin_too(engine, graph, folder, *_):
        return open_on_the_cpu(engine, graph, folder if (folder / GRAPH_FILE).exists() else repository / "sd_unet")

    monkeypatch.setattr(engines, "open_on_gpu", open_twin_too)
    export(repository, "--precision", "int8", "--name", "small")
    progress = capsys.readouterr().err
    assert "than fp16 here" in progress or "as fast as fp16 here" in progress
    small, usual = (read_manifest(repository, name) for name in ("small", "sd"))
    assert small.graphs["unet"].error < 0.05 and small.plans["unet_cached"].size > 50_000
    assert small.plans["unet"].sha256 != usual.plans["unet"].sha256
    assert small.plans["vae_decoder"] == usual.plans["vae_decoder"]
