"""Random LoRAs as kohya saves them, and what diffusers draws with them through PEFT."""

import diffusers
import safetensors.torch
import torch

from sdtriton.export.demo import MODEL_FOLDER
from sdtriton.export.sources.adapters.request_loras import read_factors
from sdtriton.pipeline.calls import CallSequence, run_batch
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.generation import generation_calls, with_caches
from sdtriton.pipeline.loras.files import LoraFolder
from sdtriton.pipeline.loras.inputs import PipelineLoras
from sdtriton.pipeline.sampling.sampler import make_samplers

# For each LoRA: its rank, and the words that its layers' names have.
LORAS = {
    "style": (4, ("attentions", "encoder_layers")),
    "locon": (3, ("attentions", "resnets", "samplers")),
    "unet-only": (8, ("attentions",)),
    "text-only": (1, ("encoder_layers",)),
}
MIXES = ["style", "locon:0.6", "", "style:-0.5,locon,unet-only:1.25", "text-only:2,style:0"]


def write_lora(pipeline, path, rank, words, seed=0):
    """`pipeline` is one of diffusers'."""
    prefixes = {"unet": "lora_unet", "text_encoder": "lora_te_text_model"}
    if hasattr(pipeline, "text_encoder_2"):
        prefixes |= {"text_encoder": "lora_te1_text_model", "text_encoder_2": "lora_te2"}
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for component, prefix in prefixes.items():
        for name, layer in getattr(pipeline, component).named_modules(prefix=prefix):
            name = name.replace(".", "_")
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and any(word in name for word in words):
                outputs, *inputs = layer.weight.shape
                down = torch.randn(rank, *inputs, generator=generator) / layer.weight[0].numel() ** 0.5
                up = 0.1 * torch.randn(outputs, rank, *[1] * (len(inputs) - 1), generator=generator)
                tensors |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}
                tensors[f"{name}.alpha"] = torch.tensor(rank**0.5)
    safetensors.torch.save_file(tensors, path)
    return path


def write_loras(folder, model=MODEL_FOLDER):
    folder.mkdir()
    pipeline = diffusers.DiffusionPipeline.from_pretrained(model)
    for seed, (name, (rank, words)) in enumerate(LORAS.items()):
        write_lora(pipeline, folder / f"{name}.safetensors", rank, words, seed)


def store(manifest, repository, *files):
    """As `ops lora add` does, with each file's own name."""
    folder = LoraFolder(repository, manifest.name)
    for file in files:
        folder.write(file.stem, read_factors(file, manifest.architecture, "sd", False), file.name)
    return folder


class PeftOracle:
    def __init__(self, files, model=MODEL_FOLDER):
        self.pipeline = diffusers.DiffusionPipeline.from_pretrained(model)
        self.pipeline.set_progress_bar_config(disable=True)
        for name in LORAS:
            self.pipeline.load_lora_weights(files / f"{name}.safetensors", adapter_name=name)

    def draw(self, prompt, *, loras, seed, steps, **settings):
        scales = dict.fromkeys(LORAS, 0.0)
        for name, _, scale in (entry.partition(":") for entry in loras.split(",") if entry):
            scales[name] = float(scale or 1)
        self.pipeline.set_adapters(list(scales), list(scales.values()))
        generator = torch.Generator().manual_seed(seed)
        return self.pipeline(prompt, num_inference_steps=steps, generator=generator, **settings).images[0]


@torch.inference_mode()
def draw_in_one_batch(pipeline, folder, requests, device=None):
    """The requests must make the same calls. Each is one batch, except the VAE's, which takes one image."""
    manifest, device = pipeline.manifest, device or Device()
    loras = PipelineLoras(manifest, folder, device)
    engines, sequences = with_caches(pipeline.engines, manifest, device, loras), []
    for job in (pipeline.job(**request) for request in requests):
        sampler = make_samplers(job.params, manifest, device)
        sequences.append(
            CallSequence(generation_calls(job, sampler, manifest, device, loras.open(job.params.loras)), device)
        )
    while call := sequences[0].next_call:
        batches = [sequences]
        if call.graph == "vae_decoder":
            batches = [[sequence] for sequence in sequences]
        for batch in batches:
            outputs = run_batch(engines[call.graph], [sequence.next_call for sequence in batch])
            for sequence, own in zip(batch, outputs, strict=True):
                sequence.advance(own)
    return [sequence.result() for sequence in sequences]
