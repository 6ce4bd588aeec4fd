"""The shapes of each graph's tensors, and random inputs for checking and timing it."""

import numpy as np

from ..batches import Tensors
from ..models.architecture import CACHED_UNETS, UNETS, Architecture
from .profiles import Shape

Shapes = dict[str, tuple[int, ...]]


def input_shapes(graph: str, shape: Shape, architecture: Architecture) -> Shapes:
    rows, height, width, chunks = shape
    pixels = (rows, 3, height * architecture.vae_scale, width * architecture.vae_scale)
    if graph not in UNETS:
        side = architecture.screen.crop_side if architecture.screen else 0
        others: dict[str, Shapes] = {
            "text_encoder": {"token_ids": (rows, len(architecture.text_widths) * architecture.text_length)},
            "vae_encoder": {"pixels": pixels},
            "vae_decoder": {"latents": (rows, architecture.latent_channels, height, width)},
            "safety_checker": {"pixels": (rows, 3, side, side)},
        }
        return others[graph]
    shapes: Shapes = {
        "sample": (rows, architecture.unet_channels, height, width),
        "timestep": (rows, 1),
        "text": (rows, chunks * architecture.text_length, architecture.text_width),
    }
    if conditions := sum(architecture.condition_widths):
        shapes["conditions"] = (rows, conditions)
    if graph.startswith("unet_control"):
        shapes |= {"control": pixels, "control_scale": (rows, 1)}
    if graph not in CACHED_UNETS:
        shapes["features"] = (rows, architecture.feature_channels, height, width)
    return shapes


def output_shapes(graph: str, shape: Shape, architecture: Architecture) -> Shapes:
    rows, height, width, _ = shape
    latents, scale, screen = architecture.latent_channels, architecture.vae_scale, architecture.screen
    dims: Shapes = {
        "text_encoder": (architecture.text_length + bool(architecture.pooled_width), architecture.text_width),
        **dict.fromkeys(UNETS, (latents, height, width)),
        "vae_encoder": ((1 if architecture.has_tiny_vae else 2) * latents, height, width),
        "vae_decoder": (3, height * scale, width * scale),
        "safety_checker": (screen.special_concepts + screen.concepts if screen else 0,),
    }
    features = {"features": (rows, architecture.feature_channels, height, width)} if graph in CACHED_UNETS else {}
    return {"output": (rows, *dims[graph]), **features}


def sample_inputs(graph: str, shape: Shape, architecture: Architecture, seed: int = 0) -> Tensors:
    """The UNet's rows come in pairs that differ only in their text, as a guided picture's do."""
    random = np.random.default_rng(seed)
    ranges = {"timestep": (0, 999), "pixels": (-1, 1), "control_scale": (0.5, 1.5)}

    def sample(name: str, dims: tuple[int, ...]) -> np.ndarray:
        if name == "token_ids":
            return random.integers(0, architecture.end_token + 1, dims)
        if name == "control":
            return random.integers(0, 256, dims, np.uint8)
        if name in ranges:
            return random.uniform(*ranges[name], dims).astype(np.float32)
        scale = 1 / architecture.vae_scaling_factor if name == "latents" else 1
        return random.standard_normal(dims, np.float32) * np.float32(scale)

    inputs = {name: sample(name, dims) for name, dims in input_shapes(graph, shape, architecture).items()}
    for name in inputs.keys() & {"sample", "timestep"}:
        inputs[name] = inputs[name][np.arange(shape.rows) // min(2, architecture.guided_rows)]
    return inputs
