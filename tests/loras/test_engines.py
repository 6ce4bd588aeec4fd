"""A batch with a different mix of LoRAs for each picture, on every engine that runs here, against diffusers."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tensorrt_rtx_bindings
import torch

from sdtriton.export.passes.cfg_prefix import share_cfg_prefix
from sdtriton.export.passes.editing import read_graph, write_graph
from sdtriton.export.passes.lora_bypass import bypass_unused_loras
from sdtriton.export.targets.cuda.builder import build_plan, input_ranges
from sdtriton.export.tracing.differences import largest_error
from sdtriton.model_repository.manifest_file import read_manifest
from sdtriton.pipeline.engines import ONNXRUNTIME, OPENVINO
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.engines.onnx_runtime import CPU_PROVIDER
from sdtriton.pipeline.engines.opening import open_engines, open_on_cpu, open_on_gpu, run_arrays
from sdtriton.pipeline.loras.buffers import CpuBuffers, view_of
from sdtriton.pipeline.spec.graph_inputs import sample_inputs
from sdtriton.pipeline.spec.manifest import GRAPH_FILE, model_name
from sdtriton.pipeline.spec.profiles import Shape
from support.in_process import load_in_process
from support.loras import MIXES, draw_in_one_batch, store
from support.pictures import TOLERANCE, difference, psnr

pytestmark = [pytest.mark.xdist_group("lora-engines"), pytest.mark.filterwarnings("ignore:.*no-ops in TensorRT-RTX")]

# The same seed, so that only their LoRAs tell them apart. The sides don't halve evenly.
REQUESTS = [{"prompt": "a red circle", "seed": 3, "steps": 4, "width": 56, "height": 72, "loras": mix} for mix in MIXES]


@pytest.fixture(scope="module")
def expected(peft_oracle):
    pictures = [peft_oracle.draw(**request) for request in REQUESTS]
    assert all(difference(one, other) > 10 * TOLERANCE for one in pictures for other in pictures if one is not other)
    return pictures


@pytest.fixture(scope="module")
def in_process():
    return load_in_process(lora_rank=16)


@pytest.fixture(scope="module")
def for_openvino(exported, demo_repository):
    return exported("openvino", demo_repository, "--target", "cpu", "--engine", OPENVINO)


@pytest.fixture(scope="module")
def for_tensorrt(exported, cuda_repository):
    return exported("cuda", cuda_repository, "--target", "cuda", "--defer-build")


def opened(in_process, repository):
    manifest = read_manifest(repository, "sd")
    return replace(in_process, manifest=manifest, engines=open_engines(manifest, repository, Device()))


@pytest.mark.parametrize("repository", [None, "lora_repository", pytest.param("for_openvino", marks=pytest.mark.slow)])
def test_on_a_cpu(request, in_process, files, expected, tmp_path, repository):
    pipeline = opened(in_process, request.getfixturevalue(repository)) if repository else in_process
    folder = store(pipeline.manifest, tmp_path, *files.iterdir())
    assert max(map(difference, draw_in_one_batch(pipeline, folder, REQUESTS), expected)) <= TOLERANCE
    # Alone, each leaves some of the inputs unused.
    for one, picture in zip(REQUESTS, expected, strict=True):
        assert difference(draw_in_one_batch(pipeline, folder, [one])[0], picture) <= TOLERANCE
    cached = [{**each, "cache_interval": 2, "guidance_cutoff": 0.5} for each in REQUESTS]
    ours, theirs = (draw_in_one_batch(each, folder, cached) for each in (pipeline, in_process))
    assert max(map(difference, ours, theirs)) <= TOLERANCE


@pytest.mark.slow
def test_in_int8(exported, demo_repository, in_process, files, tmp_path):
    """Call by call, since with random LoRAs any small error can lead the steps to another picture."""
    int8 = opened(in_process, exported("int8", demo_repository, "--target", "cpu", "--precision", "int8"))
    assert int8.manifest.graphs["unet"].precision == "int8"
    lora_inputs, calls = int8.manifest.architecture.lora_inputs("unet"), []

    def run_both(inputs, outputs):
        without = inputs | {name: torch.zeros_like(inputs[name]) for name in lora_inputs}
        engines = (in_process.engines["unet"], int8.engines["unet"])
        results = [engine.run(each, outputs) for engine in engines for each in (inputs, without)]
        calls.append(torch.stack([each[outputs[0]].flatten() for each in results]))
        return results[0]

    pipeline = replace(in_process, engines=in_process.engines | {"unet": SimpleNamespace(run=run_both)})
    draw_in_one_batch(pipeline, store(pipeline.manifest, tmp_path, *files.iterdir()), REQUESTS)
    exact, exact_without, rounded, rounded_without = torch.cat(calls, 1)
    assert (rounded - exact).norm() < 0.05 * exact.norm()
    # The LoRAs change a call about as much as rounding does, but rounding averages out.
    effect = exact - exact_without
    assert float((rounded - rounded_without) @ effect / (effect @ effect)) == pytest.approx(1, abs=0.1)


def test_a_cpus_buffers_are_reused_but_not_by_calls_that_overlap():
    buffers = CpuBuffers()
    with buffers.borrow() as one, buffers.borrow() as other:
        addresses = {view_of(each, "a", (2, 8), torch.float32).data_ptr() for each in (one, other)}
    with buffers.borrow() as again:
        assert len(addresses) == 2 and view_of(again, "a", (8,), torch.float32).data_ptr() in addresses
        assert view_of(again, "a", (4, 8), torch.float32).shape == (4, 8)


@pytest.mark.slow
def test_a_gpus_fp16_graphs_through_its_fixed_buffers(for_tensorrt, in_process, files, expected, tmp_path, monkeypatch):
    """ONNX Runtime's CPU provider stands in for the GPU, and reads the factors by their address."""
    monkeypatch.setattr("sdtriton.pipeline.engines.onnx_runtime.CUDA_PROVIDER", CPU_PROVIDER)
    # After these graphs it would empty the GPU's memory pool, which isn't there.
    monkeypatch.setattr("sdtriton.pipeline.engines.onnx_runtime.VAE_GRAPHS", ())
    manifest, device = read_manifest(for_tensorrt, "sd"), Device()
    device.is_cpu = False
    engines = {
        graph: open_on_gpu(ONNXRUNTIME, graph, for_tensorrt / model_name("sd", graph), manifest, device)
        for graph in manifest.graphs
    }
    pipeline = replace(in_process, manifest=manifest, engines=engines)
    folder = store(manifest, tmp_path, *files.iterdir())
    # The second batch finds the first one's factors in the buffers.
    for some in (slice(1, 5), slice(0, 3)):
        assert min(map(psnr, draw_in_one_batch(pipeline, folder, REQUESTS[some], device), expected[some])) > 40
    # One buffer for each input, whichever graphs take it.
    assert sorted(name for name, *_ in device._shared_buffers) == sorted(manifest.architecture.loras.inputs)


@pytest.mark.parametrize("graph", ["text_encoder", "unet", "unet_cached"])
@pytest.mark.slow
def test_tensorrt_rtx_builds_the_graph(for_tensorrt, tmp_path, graph):
    ranges = input_ranges(graph, read_manifest(for_tensorrt, "sd"))[-1:]
    assert {shapes[-1][1] for name, shapes in ranges[0].items() if name.endswith("_lora")} == {16}
    path = for_tensorrt / model_name("sd", graph) / GRAPH_FILE
    build_plan(tensorrt_rtx_bindings, path, ranges, tmp_path / "plan", tmp_path / "cache", print)
    assert (tmp_path / "plan").stat().st_size > 10_000


@pytest.mark.parametrize("engine", [ONNXRUNTIME, OPENVINO])
@pytest.mark.slow
def test_the_cfg_prefix_is_not_shared_between_different_loras(for_openvino, tmp_path, engine):
    architecture = read_manifest(for_openvino, "sd").architecture
    folder, names = shutil.copytree(for_openvino / "sd_unet", tmp_path / "unet"), architecture.lora_inputs("unet")
    plain, model = open_on_cpu(ONNXRUNTIME, "unet", for_openvino / "sd_unet"), read_graph(folder / GRAPH_FILE)
    share_cfg_prefix(model, names)
    if engine == ONNXRUNTIME:
        bypass_unused_loras(model, names)
    write_graph(model, folder / GRAPH_FILE)
    shared = open_on_cpu(engine, "unet", folder)
    for rank in (1, 8):
        inputs = sample_inputs("unet", Shape(6, 9, 6, 1), architecture, lora_rank=rank)
        inputs["attention_lora"][1] *= 5
        inputs["resnet_lora"][3] *= 5
        assert largest_error(*(run_arrays(each, inputs)["output"] for each in (shared, plain))) < 1e-5
