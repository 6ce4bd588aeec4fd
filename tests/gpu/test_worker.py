"""`make test-gpu-worker`: what only a GPU can show of the worker. It needs no Triton, no export and no network.

Each test runs on the GPU in fp16, and as a rehearsal on the CPU in fp32. The oracle is diffusers on the CPU.
"""

import math
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.gpu.figures import LEAST_PSNR
from benchmarks.gpu.models import load_demo
from benchmarks.gpu.with_worker import RehearsalDevice, describe, local_worker, pixels_of, torch_engines
from sdtriton.client.errors import ServerError
from sdtriton.export.demo import MODEL_FOLDER
from sdtriton.pipeline.calls import CallSequence
from sdtriton.pipeline.engines import OUTPUT_AND_FEATURES, OutOfMemoryError
from sdtriton.pipeline.engines.device import open_device
from sdtriton.pipeline.engines.shared_engines import SharedEngine
from sdtriton.pipeline.engines.staged_engine import CUDA_GRAPHS_KEPT
from sdtriton.pipeline.generation import generation_calls
from sdtriton.pipeline.loras.files import Factors
from sdtriton.pipeline.loras.layout import LoraLayout
from sdtriton.pipeline.previews import PreviewDecoder, PreviewMaker
from sdtriton.pipeline.sampling.sampler import make_samplers
from sdtriton.pipeline.spec.graph_inputs import sample_inputs
from sdtriton.pipeline.spec.profiles import Shape
from support.oracle import SCHEDULERS, Oracle
from support.pictures import make_mask, make_photo, psnr

PROMPT = "a red circle on a blue background"
INIT_IMAGE = {"init_image": make_photo(64, 64), "strength": 0.8}
TASKS = {"text": {}, "mask": {**INIT_IMAGE, "mask_image": make_mask(64, 64)}}


@pytest.fixture(scope="module", params=["cuda", "rehearsal"])
def device(request):
    if request.param == "rehearsal":
        return RehearsalDevice()
    return open_device("cuda:0")


@pytest.fixture(scope="module")
def oracle():
    return Oracle(MODEL_FOLDER)


@pytest.fixture
def demo(device):
    """With no CUDA graph yet."""
    device.activate()
    pipeline = load_demo(device.torch_device)
    if is_gpu(device):
        pipeline.to(torch.float16)
    manifest = describe(pipeline, longest_side=160)
    engines = torch_engines(pipeline, manifest, device)
    return SimpleNamespace(pipeline=pipeline, manifest=manifest, engines=engines)


@pytest.fixture
def worker(demo, device):
    with local_worker(demo.pipeline, demo.manifest, demo.engines, device) as running:
        yield running


@pytest.fixture(autouse=True)
def every_capture_works(caplog):
    """Without its CUDA graph a call is only slower, so no picture would show it."""
    yield
    assert [record.message for record in caplog.get_records("call") if "CUDA graph" in record.message] == []


def is_gpu(device):
    return device.torch_device.type == "cuda"


@contextmanager
def waits_forbidden(device):
    if not is_gpu(device):
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
        with pytest.raises(RuntimeError, match="synchroniz"):
            torch.ones(1, device=device.torch_device).item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def draw(worker, **request):
    return pixels_of(*worker.submit(worker.job(prompt=PROMPT, **request)))


def unet_inputs(demo, device, shape, seed=0):
    arrays = sample_inputs("unet", shape, demo.manifest.architecture, seed)
    return {name: device.upload(array) for name, array in arrays.items()}


def assert_close(output, expected):
    assert (output - expected).abs().max() <= 0.01 * expected.abs().max()


def allocate_too_much(device):
    torch.empty(2**50, dtype=torch.uint8, device=device.torch_device)


def taking_loras(manifest, pipeline):
    """Export's own description needs libraries that a bare machine lacks."""
    architecture, inputs = manifest.architecture, defaultdict(dict)
    for component in ("text_encoder", "unet"):
        for name, layer in pipeline.components[component].named_modules(prefix=component):
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
                inputs[architecture.lora_input_for(component, name)][name] = list(layer.weight.shape)
    layout = LoraLayout(16, str(pipeline.dtype).removeprefix("torch."), dict(inputs))
    return replace(manifest, architecture=replace(architecture, loras=layout))


def random_lora(layout, rank):
    random, factors = np.random.default_rng(rank), {}
    for name, layer in layout.layers.items():
        outputs, inputs = layer.weight_shape[0], math.prod(layer.weight_shape[1:])
        down, up = random.standard_normal((rank, inputs)), random.standard_normal((outputs, rank))
        factors[name] = Factors(down, up, 0.15 / math.sqrt(rank * inputs))
    return factors


def with_fused(lora, scale):
    """diffusers with the LoRA added to its weights, which needs no PEFT."""
    oracle = Oracle(MODEL_FOLDER)
    for name, (down, up, own_scale) in lora.items():
        component, _, layer = name.partition(".")
        weight = oracle.pipeline.components[component].get_submodule(layer).weight.data
        weight += torch.from_numpy(scale * own_scale * up @ down).view_as(weight)
    return oracle


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_no_step_waits_for_the_device(demo, device, worker, oracle, scheduler, task):
    request = {"seed": 1, "steps": 6, "scheduler": scheduler, **TASKS[task]}
    job = worker.job(prompt=PROMPT, **request)
    (sampler,) = make_samplers(job.params, demo.manifest, device)

    def make_a_call():
        call = sequence.next_call
        inputs = call.inputs
        if call.graph == "text_encoder":
            inputs = {"token_ids": device.upload(inputs["token_ids"])}
        sequence.advance(demo.engines[call.graph].run(inputs, call.outputs))

    with torch.inference_mode():
        previews = PreviewMaker(PreviewDecoder(torch.zeros(37, 12), demo.manifest.architecture, device), 100, [sampler])
        sequence = CallSequence(generation_calls(job, [sampler], demo.manifest, device, previews=previews), device)
        # A shape's first call sets up its kernels, which may wait.
        while not sampler.steps_done:
            make_a_call()
        with waits_forbidden(device):
            while sampler.steps_left:
                make_a_call()
    assert psnr(draw(worker, **request), oracle.draw(PROMPT, **request)) >= LEAST_PSNR


def test_cuda_graphs_outlive_changes_of_batch_size(demo, device):
    engine, module_calls = demo.engines["unet"], []
    demo.pipeline.unet.register_forward_pre_hook(lambda *_: module_calls.append(1))
    for seed, rows in enumerate([2, 4, 2, 6, 4, 6, 2, 4, 6, 2]):
        inputs = unet_inputs(demo, device, Shape(rows, 8, 8, 1), seed)
        expected, before = engine.binder.run(inputs, OUTPUT_AND_FEATURES), len(module_calls)
        for name, output in engine.run(inputs, OUTPUT_AND_FEATURES).items():
            assert_close(output, expected[name])
        # By then each size has come twice.
        if seed >= 6 and is_gpu(device):
            assert len(module_calls) == before


def test_more_shapes_than_are_kept_spoil_no_result(demo, device):
    """The first shape stays while the others are dropped, and what is freed with them is written over."""
    engine, results = demo.engines["unet"], []
    others = [Shape(2, 9 + number, 8, 1) for number in range(CUDA_GRAPHS_KEPT + 3)]
    for seed, shape in enumerate(each for other in others for each in (other, other, Shape(2, 8, 8, 1))):
        inputs = unet_inputs(demo, device, shape, seed)
        results.append((inputs, engine.run(inputs)["output"]))
        device.release_memory()
    for inputs, output in results:
        assert_close(output, engine.binder.run(inputs)["output"])


def test_another_thread_may_use_the_device_during_a_capture(device):
    """As the server's does, when it uploads a picture for the safety checker, or lets go of one that was downloaded."""
    total, uploaded = device.upload(np.zeros(4, np.float32)), []
    downloaded = [device.download(total + 1)]

    def meanwhile():
        device.activate()
        uploaded.append(device.upload(np.arange(4, dtype=np.float32)))
        downloaded.clear()

    def enqueue():
        total.add_(1)
        thread = threading.Thread(target=meanwhile)
        thread.start()
        thread.join()

    with torch.inference_mode():
        enqueue()
        downloaded.append(device.download(total + 1))
        replay = device.capture(enqueue)
        assert uploaded[-1].tolist() == [0, 1, 2, 3]
        replay()
        replay()
    assert (total + device.upload(np.ones(4, np.float32))).tolist() == [4] * 4


def test_a_capture_that_lacks_memory_is_tried_again(device):
    total, tries = device.upload(np.zeros(1, np.float32)), []

    def enqueue():
        total.add_(1)
        tries.append(1)
        if len(tries) == 1 and is_gpu(device):
            allocate_too_much(device)

    with torch.inference_mode():
        device.capture(enqueue)()
    assert total.item() == 1


def test_pictures_that_join_and_leave_a_batch(worker, oracle):
    requests = [{"seed": steps, "steps": steps, "scheduler": "euler"} for steps in (5, 8, 11, 14, 6)]
    pictures = worker.submit(*(worker.job(prompt=PROMPT, **request) for request in requests))
    for picture, request in zip(pictures, requests, strict=True):
        assert psnr(pixels_of(picture), oracle.draw(PROMPT, **request)) >= LEAST_PSNR
        assert picture.seconds["denoise"] > 0
    assert any(picture.batch_size_sum > 2 * picture.job.params.steps for picture in pictures)


def test_mixed_loras_in_a_batch_and_two_pipelines_on_one_device(demo, device):
    """The pipelines share their engines and buffers, and each has a LoRA of its own under the same name."""
    manifest = taking_loras(demo.manifest, demo.pipeline)
    engines = {
        graph: SharedEngine(engine, device, is_thread_safe=False)
        for graph, engine in torch_engines(demo.pipeline, manifest, device).items()
    }
    request, scales = {"seed": 1, "steps": 8, "scheduler": "euler"}, (1, 0, -0.5)
    loras = [random_lora(manifest.architecture.loras, rank) for rank in (3, 12)]
    with ExitStack() as running:
        workers = [running.enter_context(local_worker(demo.pipeline, manifest, engines, device)) for _ in loras]
        jobs = [[worker.job(prompt=PROMPT, loras=f"own:{scale}", **request) for scale in scales] for worker in workers]
        for worker, lora in zip(workers, loras, strict=True):
            worker.loras.write("own", lora, "random")
        batches = [worker.submit(*own) for worker, own in zip(workers, jobs, strict=True)]
        drawn = [pixels_of(picture) for batch in batches for picture in batch]
    assert all(picture.batch_size_sum > 2 * request["steps"] for batch in batches for picture in batch)
    expected = [with_fused(lora, scale).draw(PROMPT, **request) for lora in loras for scale in scales]
    assert min(map(psnr, drawn, expected)) >= LEAST_PSNR
    assert max(psnr(expected[0], other) for other in expected[1:]) < LEAST_PSNR


def test_cache_interval_and_guidance_cutoff(worker, oracle):
    request = {"seed": 1, "steps": 12, "scheduler": "euler"}
    with oracle.shortcuts(guided_calls=6, interval=3):
        expected = oracle.draw(PROMPT, **request)
    picture = draw(worker, cache_interval=3, guidance_cutoff=0.5, **request)
    assert psnr(picture, expected) >= LEAST_PSNR
    assert psnr(picture, expected) > psnr(picture, oracle.draw(PROMPT, **request))


def test_nan_fails_one_picture_and_not_its_batch(worker, oracle):
    sound, poisoned = (worker.job(prompt=PROMPT, seed=1, steps=6) for _ in range(2))
    poisoned.token_weights = np.full(poisoned.token_ids.shape, np.nan, np.float32)
    first, second = worker.submit(sound, poisoned)
    with pytest.raises(ServerError, match="the unet's numbers overflowed"):
        pixels_of(second)
    assert psnr(pixels_of(first), oracle.draw(PROMPT, seed=1, steps=6)) >= LEAST_PSNR
    assert first.batch_size_sum > 2 * first.steps


def test_out_of_memory_splits_a_batch_and_fails_only_what_cannot_fit(demo, device, worker, oracle):
    refused = []

    def room_for_one_small_picture(unet, arguments):
        if arguments[0].numel() > 2 * 4 * 8 * 8:
            refused.append(len(arguments[0]))
            allocate_too_much(device)

    demo.pipeline.unet.register_forward_pre_hook(room_for_one_small_picture)
    pictures = worker.submit(*(worker.job(prompt=PROMPT, seed=seed, steps=6) for seed in range(3)))
    for seed, picture in enumerate(pictures):
        assert psnr(pixels_of(picture), oracle.draw(PROMPT, seed=seed, steps=6)) >= LEAST_PSNR
    assert max(refused) > 2
    with pytest.raises(OutOfMemoryError):
        draw(worker, width=128, height=128, steps=2)
    assert psnr(draw(worker, seed=0, steps=6), pixels_of(pictures[0])) >= LEAST_PSNR


def test_tiles(demo, device):
    request = {"seed": 1, "steps": 5, "init_image": make_photo(152, 104), "strength": 0.6}
    oracle = Oracle(MODEL_FOLDER)
    whole = oracle.draw(PROMPT, **request)
    oracle.pipeline.vae.enable_tiling()
    tiled = oracle.draw(PROMPT, **request)
    manifest = replace(demo.manifest, limits=replace(demo.manifest.limits, vae_tile=64))
    with local_worker(demo.pipeline, manifest, demo.engines, device) as worker:
        picture = draw(worker, width=152, height=104, **request)
    assert psnr(picture, tiled) >= LEAST_PSNR and psnr(picture, tiled) > psnr(picture, whole)


def test_what_calibration_captured_is_replayed_by_the_loops_thread(demo, device, oracle):
    pytest.importorskip("scipy")
    manifest = replace(demo.manifest, limits=replace(demo.manifest.limits, max_width=64, max_height=64))
    with local_worker(demo.pipeline, manifest, demo.engines, device) as worker:
        assert all(cost.seconds(2, 64 * 64) > 0 for cost in worker.worker.calibrate().costs.values())
        assert psnr(draw(worker, seed=1, steps=6), oracle.draw(PROMPT, seed=1, steps=6)) >= LEAST_PSNR


def test_a_cuda_fault_is_told_from_other_errors():
    """An index out of range ends CUDA for its whole process, so this has one of its own. A CPU has nothing like it."""
    code = """
import contextlib, torch
from sdtriton.pipeline.engines.device import open_device
device = open_device("cuda:0")
with contextlib.suppress(RuntimeError):
    torch.empty(2**50, device="cuda")
print(device.has_faulted())
with contextlib.suppress(RuntimeError):
    torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")]
print(device.has_faulted(), flush=True)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.split()[:1] == ["False"] and "True" in result.stdout.split(), result.stderr
