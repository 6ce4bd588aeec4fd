"""The shapes of each graph's inputs, and random inputs for checking and timing it."""

import numpy as np

from .batches import Tensors
from .manifest import Architecture
from .profiles import Shape


def input_shapes(graph: str, shape: Shape, architecture: Architecture) -> dict[str, tuple[int, ...]]:
    rows, height, width, chunks = shape
    latents = (rows, architecture.latent_channels, height, width)
    scale, text_length = architecture.vae_scale, architecture.text_length
    unet = {"sample": latents, "timestep": (rows, 1), "text": (rows, chunks * text_length, architecture.text_width)}
    shapes: dict[str, dict[str, tuple[int, ...]]] = {
        "text_encoder": {"token_ids": (rows, text_length)},
        "unet": {**unet},
        "unet_cached": {**unet, "features": (rows, architecture.feature_channels, height, width)},
        "vae_encoder": {"pixels": (rows, 3, height * scale, width * scale)},
        "vae_decoder": {"latents": latents},
    }
    return shapes[graph]


def sample_inputs(graph: str, shape: Shape, architecture: Architecture, seed: int = 0) -> Tensors:
    """The UNet's rows come in pairs that differ only in their text, as a guided picture's do."""
    random = np.random.default_rng(seed)

    def sample(name: str, dims: tuple[int, ...]) -> np.ndarray:
        if name == "token_ids":
            return random.integers(0, architecture.end_token + 1, dims)
        if name in ("timestep", "pixels"):
            return random.uniform(*((0, 999) if name == "timestep" else (-1, 1)), dims).astype(np.float32)
        scale = 1 / architecture.vae_scaling_factor if name == "latents" else 1
        return random.standard_normal(dims, np.float32) * np.float32(scale)

    inputs = {name: sample(name, dims) for name, dims in input_shapes(graph, shape, architecture).items()}
    for name in inputs.keys() & {"sample", "timestep"}:
        inputs[name] = inputs[name][np.arange(shape.rows) // 2]
    return inputs
