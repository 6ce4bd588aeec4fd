"""The shapes of each graph's tensors, and random inputs for checking and timing it."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ..loras.layout import UNUSED_RANK
from ..models.architecture import Architecture, Shapes
from .profiles import Profile, Shape

if TYPE_CHECKING:
    from ..engines import Tensors

Arrays = dict[str, np.ndarray]
# A function such as `input_shapes` or `output_shapes`.
ShapesOf = Callable[[str, Shape, Architecture], Shapes]

_INTEGER_INPUTS = {"token_ids": "int64", "control": "uint8"}
# Random LoRA factors of this size change a layer's output by 1 to 20%.
_SAMPLE_LORA_SIZE = 0.02


def dtype_of(tensor: str, architecture: Architecture) -> str:
    """Returns numpy's name for the type of a graph's input or output."""
    if architecture.loras and tensor in architecture.loras.inputs:
        return architecture.loras.dtype
    return _INTEGER_INPUTS.get(tensor, "float32")


def input_shapes(graph: str, shape: Shape, architecture: Architecture, lora_rank: int = UNUSED_RANK) -> Shapes:
    shapes = _own_input_shapes(graph, shape, architecture)
    if loras := architecture.loras:
        shapes |= {name: (shape.batch_size, lora_rank, loras.widths[name]) for name in architecture.lora_inputs(graph)}
    return shapes


def largest_input_shapes(graph: str, shape: Shape, architecture: Architecture) -> Shapes:
    """As `input_shapes`, with LoRAs of the highest rank that the pipeline takes."""
    if architecture.loras:
        return input_shapes(graph, shape, architecture, architecture.loras.largest_call_rank)
    return input_shapes(graph, shape, architecture)


def _own_input_shapes(graph: str, shape: Shape, architecture: Architecture) -> Shapes:
    if graph in architecture.denoisers:
        return architecture.denoiser_input_shapes(graph, shape)
    batch_size, height, width, *_ = shape
    side = architecture.safety_checker.crop_side if architecture.safety_checker else 0
    shapes: dict[str, Shapes] = {
        "text_encoder": {"token_ids": (batch_size, sum(each.length for each in architecture.prompt_formats))},
        "vae_encoder": {"pixels": (batch_size, 3, height * architecture.vae_scale, width * architecture.vae_scale)},
        "vae_decoder": {"latents": (batch_size, architecture.latent_channels, height, width)},
        "safety_checker": {"pixels": (batch_size, 3, side, side)},
    }
    return shapes[graph]


def output_shapes(graph: str, shape: Shape, architecture: Architecture) -> Shapes:
    if graph in architecture.denoisers:
        return architecture.denoiser_output_shapes(graph, shape)
    batch_size, height, width, *_ = shape
    latents, scale, safety_checker = architecture.latent_channels, architecture.vae_scale, architecture.safety_checker
    dims: Shapes = {
        "text_encoder": architecture.text_shape(),
        "vae_encoder": ((2 if architecture.vae_gives_distribution else 1) * latents, height, width),
        "vae_decoder": (3, height * scale, width * scale),
        "safety_checker": (safety_checker.special_concepts + safety_checker.concepts if safety_checker else 0,),
    }
    return {"output": (batch_size, *dims[graph])}


def buffer_lengths(
    shapes_of: ShapesOf, graph: str, profiles: list[Profile], architecture: Architecture
) -> dict[str, int]:
    """Returns, for each tensor, the most elements that it has in any of the profiles."""
    largest = [shapes_of(graph, profile.max_shape, architecture) for profile in profiles]
    return {name: max(math.prod(shapes[name]) for shapes in largest) for name in largest[0]}


def shape_of(graph: str, inputs: "Tensors", architecture: Architecture) -> Shape:
    """The inverse of `input_shapes`."""
    if graph in architecture.denoisers:
        return architecture.denoiser_shape(inputs)
    tensor = next(iter(inputs.values()))
    if graph == "vae_decoder":
        return Shape(len(tensor), tensor.shape[2], tensor.shape[3], 1)
    if graph == "vae_encoder":
        scale = architecture.vae_scale
        return Shape(len(tensor), tensor.shape[2] // scale, tensor.shape[3] // scale, 1)
    return Shape(len(tensor), 1, 1, 1)


def sample_inputs(
    graph: str, shape: Shape, architecture: Architecture, seed: int = 0, lora_rank: int = UNUSED_RANK
) -> Arrays:
    """Makes random inputs. A denoiser's come in pairs that differ only in their text, as in a CFG batch."""
    random = np.random.default_rng(seed)
    ranges = {"timestep": (0, 999), "pixels": (-1, 1), "control_scale": (0.5, 1.5), "prompt_length": (1, 32)}
    loras = architecture.lora_inputs(graph)

    def sample(name: str, dims: tuple[int, ...]) -> np.ndarray:
        if name in loras:
            size = 0 if lora_rank == UNUSED_RANK else _SAMPLE_LORA_SIZE
            return (random.standard_normal(dims, np.float32) * size).astype(dtype_of(name, architecture))
        if name == "token_ids":
            # Every vocabulary has the ids up to this one.
            last = min(max([each.pad_token, *each.end_tokens]) for each in architecture.prompt_formats)
            return random.integers(0, last + 1, dims)
        if name == "control":
            return random.integers(0, 256, dims, np.uint8)
        if name in ranges:
            return random.uniform(*ranges[name], dims).astype(np.float32)
        scale = 1 / architecture.vae_scaling_factor if name == "latents" else 1
        return random.standard_normal(dims, np.float32) * np.float32(scale)

    inputs = {name: sample(name, dims) for name, dims in input_shapes(graph, shape, architecture, lora_rank).items()}
    for name in inputs.keys() & {"sample", "timestep", *loras}:
        inputs[name] = inputs[name][np.arange(shape.batch_size) // min(2, architecture.cfg_batch_size)]
    return inputs
