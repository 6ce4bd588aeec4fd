"""A step never waits for the device. On `meta` tensors, which have no values, all that would wait can be seen."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sdtriton.client.fields import SCHEDULERS
from sdtriton.pipeline.calls import CallSequence, run_batch
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.engines.staged_engine import StagedEngine
from sdtriton.pipeline.generation import generation_calls, with_caches
from sdtriton.pipeline.loras.files import Factors, LoraFolder
from sdtriton.pipeline.loras.inputs import PipelineLoras
from sdtriton.pipeline.loras.layout import LoraLayout
from sdtriton.pipeline.models.architecture import INPAINTING, INSTRUCT
from sdtriton.pipeline.previews import PreviewDecoder, PreviewMaker
from sdtriton.pipeline.sampling import sampler as sampler_module
from sdtriton.pipeline.sampling.sampler import make_samplers
from sdtriton.pipeline.spec.profiles import Profile, Shape
from support.in_process import load_in_process
from support.pictures import make_mask, make_photo
from support.tiny_transformers import ARCHITECTURES, tiny_transformer

INIT_IMAGE = {"init_image": make_photo(40, 32), "strength": 0.9}
TWO_PASSES = {"hires": 1, "first_pass_width": 32, "hires_steps": 4}
MASKED = {**INIT_IMAGE, "mask_image": make_mask(40, 32), "cache_interval": 2, "guidance_cutoff": 0.5}
ANY_SHAPE = [Profile(Shape(1, 1, 1, 1), Shape(2, 8, 8, 1), Shape(8, 16, 16, 8, 64))]


class Waits(TorchDispatchMode):
    """Notes each operation that on a GPU would wait for it, or download from it."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        on_device = any(each.is_meta for each in tensors)
        if on_device and ("linalg" in name or name in ("_local_scalar_dense", "nonzero", "is_nonzero", "equal")):
            raise AssertionError(f"{name} reads a value on the device")
        result = operation(*args, **kwargs)
        results = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        from_host = any(each.is_cpu and (each.ndim or "copy" in name) for each in tensors)
        if on_device and any(each.is_cpu for each in results):
            self.found.append(f"{name} downloads")
        elif from_host and any(each.is_meta for each in results) and not kwargs.get("non_blocking"):
            self.found.append(f"{name} uploads, and waits")
        return result


class NoWork:
    def bind(self, inputs, outputs):
        return lambda: None


def waits_before_the_decoder(pipeline, lora_folder=None, **request):
    """For two pictures in one batch, with previews, from their first call on."""
    manifest, device = pipeline.manifest, Device("meta")
    architecture = manifest.architecture
    engines = {
        graph: StagedEngine(graph, NoWork(), architecture, ANY_SHAPE, device, True) for graph in architecture.graphs
    }
    loras = lora_folder and PipelineLoras(manifest, lora_folder, device)
    engines = with_caches(engines, manifest, device, loras)
    prompt = "a (red:1.2) circle" if architecture.takes_emphasis else "a red circle"
    job = pipeline.job(prompt, prompt_syntax="a1111", steps=5, **request)
    samplers = [make_samplers(job.params, manifest, device) for _ in range(2)]
    job_loras = loras and loras.open(job.params.loras)
    features = 9 * architecture.latent_channels // architecture.vae_patch_size**2 + 1
    decoder = PreviewDecoder(torch.zeros(features, 12), architecture, device)
    # A tensor on `meta` can't be copied to the host.
    device.download = lambda tensor: tensor
    sequences = [
        CallSequence(generation_calls(job, each, manifest, device, job_loras, PreviewMaker(decoder, 2, each)), device)
        for each in samplers
    ]
    with Waits() as waits:
        while samplers[0][-1].steps_left:
            graph = sequences[0].next_call.graph
            outputs = run_batch(engines[graph], [sequence.next_call for sequence in sequences])
            for sequence, own in zip(sequences, outputs, strict=True):
                sequence.advance(own)
    assert samplers[0][-1].steps_done >= 4 and samplers[0][-1].latents.is_meta
    return waits.found


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("task", [{}, MASKED], ids=["text", "mask"])
def test_no_scheduler_waits(demo, scheduler, task):
    assert waits_before_the_decoder(demo, scheduler=scheduler, **task) == []


@pytest.mark.parametrize(
    ("change", "task"),
    [
        ({"denoiser_type": INPAINTING}, MASKED),
        ({"denoiser_type": INPAINTING}, {}),
        ({"denoiser_type": INPAINTING}, {**TWO_PASSES, "hires_upscaler": "latent"}),
        ({}, TWO_PASSES),
        ({"denoiser_type": INSTRUCT}, INIT_IMAGE),
        ({"guidance_width": 16, "has_controlnet": True}, {"control_image": make_photo(40, 32)}),
    ],
)
def test_no_task_waits(demo, change, task):
    manifest = replace(demo.manifest, architecture=replace(demo.manifest.architecture, **change))
    assert waits_before_the_decoder(replace(demo, manifest=manifest), **task) == []


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_no_transformer_waits(name, made_once):
    pipeline = load_in_process(tiny_transformer(name, made_once))
    task = {"init_image": make_photo(64, 64), "mask_image": make_mask(64, 64), "cache_interval": 2}
    assert waits_before_the_decoder(pipeline, **task) == []


def test_no_lora_waits(demo, tmp_path):
    """Not even for its first upload."""
    layers = {"text_lora": {"text_encoder.layer": [8, 8]}, "attention_lora": {"unet.layer": [8, 8]}}
    architecture = replace(demo.manifest.architecture, loras=LoraLayout(8, "float16", layers))
    profiles = dict.fromkeys(architecture.graphs, ANY_SHAPE)
    pipeline = replace(demo, manifest=replace(demo.manifest, architecture=architecture, profiles=profiles))
    folder, factors = LoraFolder(tmp_path, "sd"), Factors(np.ones((2, 8)), np.ones((8, 2)), 1.0)
    folder.write("style", dict.fromkeys(architecture.loras.layers, factors), "ones")
    assert waits_before_the_decoder(pipeline, folder, loras="style:0.5", **MASKED) == []


def test_left_to_itself_a_scheduler_is_seen_to_wait(demo, monkeypatch):
    monkeypatch.setattr(sampler_module, "HostCoefficients", lambda device: sampler_module.nullcontext())
    assert len(waits_before_the_decoder(demo, scheduler="euler_a")) == 2 * 5
    with pytest.raises(AssertionError, match="reads a value"):
        waits_before_the_decoder(demo, scheduler="unipc")
