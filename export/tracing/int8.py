"""Quantises a UNet to int8. A few images calibrate the range of its activations, and one more measures the error."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ...client.image_encoding import encode_image
from ...client.reporting import Report
from ...pipeline.engines import ONNXRUNTIME
from ...pipeline.engines.device import Device
from ...pipeline.engines.onnx_runtime import OnnxEngine
from ...pipeline.engines.opening import open_on_cpu, run_arrays
from ...pipeline.generation import generation_calls
from ...pipeline.models.architecture import INSTRUCT, Architecture
from ...pipeline.request.rows import check_row, make_job
from ...pipeline.sampling.sampler import make_samplers
from ...pipeline.spec.graph_inputs import Arrays, dtype_of, input_shapes, output_shapes, shape_of
from ...pipeline.spec.manifest import GRAPH_FILE, Manifest, model_name
from ...pipeline.spec.profiles import Shape
from ...pipeline.text.prompts import PromptTokenizer
from ..passes.editing import read_graph, write_graph
from ..passes.quantize import with_peak_outputs, write_quantized
from .onnx_files import Reference

_CALIBRATION_PROMPTS = (
    "a close portrait of an old fisherman, soft window light, photograph",
    "a city street at night in the rain, neon signs, highly detailed",
    "a yellow triangle on a black background",
    "a pencil sketch of a green square on white paper",
)
_HELD_OUT_PROMPT = "a red circle on a blue background, oil painting of a harbour"
_STEPS = 8
# A layer's range changes little with the image's size, and the time grows with its area.
_LARGEST_SIDE = 256


def quantize_unet(staging: Path, manifest: Manifest, float_folder: Path, report: Report) -> list[Reference]:
    """Writes an int8 UNet into `staging`, from the float one in `float_folder`.

    It returns references to check it against: the float UNet's calls for an image that the calibration did not see.
    """
    model = read_graph(float_folder / GRAPH_FILE)
    instrumented = with_peak_outputs(model)
    instrumented_file = (float_folder / GRAPH_FILE).with_suffix(".watched")
    write_graph(instrumented, instrumented_file)
    names = [output.name for output in instrumented.graph.output]
    engine = OnnxEngine("unet", instrumented_file)
    instrumented_file.unlink()

    def denoise(prompt: str, seed: int, outputs: Sequence[str]) -> Iterator[Reference]:
        return _denoise(lambda inputs: run_arrays(engine, inputs, outputs), staging, manifest, prompt, seed)

    peaks: Arrays = {}
    for seed, prompt in enumerate(_CALIBRATION_PROMPTS):
        report(f"calibrating int8 on picture {seed + 1} of {len(_CALIBRATION_PROMPTS)}")
        for _, outputs in denoise(prompt, seed, [name for name in names if name != "features"]):
            peaks = {name: np.maximum(peak, peaks.get(name, 0)) for name, peak in outputs.items()}
    held_out = list(denoise(_HELD_OUT_PROMPT, len(_CALIBRATION_PROMPTS), ["output", "features"]))
    path = staging / model_name(manifest.name, "unet") / GRAPH_FILE
    write_quantized(model, (float_folder / GRAPH_FILE).parent, peaks, path)
    return held_out[::2]


def _denoise(
    unet: Callable[[Arrays], Arrays], staging: Path, manifest: Manifest, prompt: str, seed: int
) -> Iterator[Reference]:
    """Generates one image's latents with `unet`, and yields the inputs and outputs of each call to it."""
    architecture = manifest.architecture
    tokenizer = PromptTokenizer(staging / model_name(manifest.name, "prepare"), manifest)
    text_encoder = open_on_cpu(ONNXRUNTIME, "text_encoder", staging / model_name(manifest.name, "text_encoder"))
    side = min(architecture.native_width, _LARGEST_SIDE, int(manifest.limits.max_area**0.5))
    values = {"prompt": prompt.encode(), "width": side, "height": side, "seed": seed, "scheduler": b"euler"}
    values |= {"steps": min(_STEPS, manifest.untuned_defaults.steps), "guidance_cutoff": 1, "cache_interval": 1}
    if architecture.denoiser_type == INSTRUCT:
        values["init_image"] = encode_image(Image.new("RGB", (8, 8)), "png")
    job = make_job(check_row(values, manifest), manifest, tokenizer)
    calls = generation_calls(job, make_samplers(job.params, manifest, Device()), manifest, Device())
    call = next(calls)
    while call.graph != "vae_decoder":
        inputs = {name: np.ascontiguousarray(tensor.numpy()) for name, tensor in call.inputs.items()}
        inputs |= _without_loras(call.graph, call.batch_size, architecture)
        if call.graph == "text_encoder":
            outputs = run_arrays(text_encoder, inputs)
        elif call.graph == "vae_encoder":
            outputs = {"output": _random_moments(shape_of(call.graph, call.inputs, architecture), architecture, seed)}
        else:
            outputs = unet(inputs)
            yield Reference(inputs, outputs)
        call = calls.send({"output": torch.from_numpy(outputs["output"])})


def _without_loras(graph: str, batch_size: int, architecture: Architecture) -> Arrays:
    """Returns the graph's LoRA inputs, if it has any, for a call that uses none."""
    shapes = input_shapes(graph, Shape(batch_size, 1, 1, 1), architecture)
    return {name: np.zeros(shapes[name], dtype_of(name, architecture)) for name in architecture.lora_inputs(graph)}


def _random_moments(shape: Shape, architecture: Architecture, seed: int) -> np.ndarray:
    """Stands in for the VAE encoder, which is not exported yet, with noise as large as a photo's latents."""
    moments = np.full(output_shapes("vae_encoder", shape, architecture)["output"], -30, np.float32)
    mean = moments[:, : architecture.latent_channels]
    mean[:] = np.random.default_rng(seed).standard_normal(mean.shape) / architecture.vae_scaling_factor
    return moments
