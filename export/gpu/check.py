"""Checks a graph on the GPU against the same graph on the CPU, which export checked against PyTorch."""

import numpy as np

from ...runtime.batches import Tensors
from ...runtime.engines import Engine
from ...runtime.manifest import Architecture, Manifest
from ...runtime.profiles import Shape
from ..errors import ExportError
from ..shapes import input_shapes

# Of the output's root mean square. fp16's rounding stays well below it, and a wrong layer goes far above.
_TOLERANCE = 0.03
# Odd, so that no side halves evenly, and small, for the CPU's sake.
_COMPARED_SHAPE = Shape(rows=2, latent_height=11, latent_width=9, text_chunks=2)


def check_engine(graph: str, engine: Engine, reference: Engine, manifest: Manifest) -> float:
    """The largest error. Every profile is compared at one shape, and run at its bounds."""
    cure = "export with --precision fp32" if manifest.graphs[graph].precision == "fp16" else "try the other --engine"
    errors = []
    for profile in manifest.profiles[graph]:
        for shape in profile.shapes:
            if not np.isfinite(engine.run(sample_inputs(graph, shape, manifest.architecture))).all():
                raise ExportError(f"The {graph} gives NaN on this GPU; {cure}")
        shape = profile.nearest(_COMPARED_SHAPE)
        # Three sets of inputs, so that a CUDA graph is recorded and replayed too.
        for seed in range(3):
            inputs = sample_inputs(graph, shape, manifest.architecture, seed)
            output = engine.run(inputs)
        expected = reference.run(inputs)
        same_shape = output.shape == expected.shape
        error = np.linalg.norm(output - expected) / (np.linalg.norm(expected) + 1e-6) if same_shape else np.inf
        if not error <= _TOLERANCE:
            raise ExportError(
                f"On this GPU the {graph} differs from the CPU by {error:.2g} (limit {_TOLERANCE}); {cure}"
            )
        errors.append(float(error))
    return max(errors)


def sample_inputs(graph: str, shape: Shape, architecture: Architecture, seed: int = 0) -> Tensors:
    random = np.random.default_rng(seed)

    def sample(name: str, dims: tuple[int, ...]) -> np.ndarray:
        if name == "token_ids":
            return random.integers(0, architecture.end_token + 1, dims)
        if name in ("timestep", "pixels"):
            return random.uniform(*((0, 999) if name == "timestep" else (-1, 1)), dims).astype(np.float32)
        scale = 1 / architecture.vae_scaling_factor if name == "latents" else 1
        return random.standard_normal(dims, np.float32) * np.float32(scale)

    return {name: sample(name, dims) for name, dims in input_shapes(graph, shape, architecture).items()}
