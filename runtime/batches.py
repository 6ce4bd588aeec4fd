"""Calls to a graph that serve several pictures."""

from collections.abc import Callable, Sequence

import numpy as np

from ..client.errors import ServerError
from .manifest import Manifest
from .profiles import Shape
from .sizes import Size

Tensors = dict[str, np.ndarray]


def run_together(graph: Callable[[Tensors], np.ndarray], calls: Sequence[Tensors]) -> list[np.ndarray]:
    """Makes one call of several whose tensors differ only in their rows, and gives each its own rows back."""
    output = graph({name: np.concatenate([call[name] for call in calls]) for name in calls[0]})
    rows = [len(next(iter(call.values()))) for call in calls]
    return np.split(output, np.cumsum(rows)[:-1])


def unet_capacity(manifest: Manifest, size: Size, on_gpu: bool) -> int:
    """How many pictures of this padded size fit in one call to the UNet."""
    limits = manifest.limits
    if not on_gpu:
        return max(1, min(limits.max_batch, limits.max_call_area // (size[0] * size[1])))
    width, height = (side // manifest.architecture.vae_scale for side in size)
    rows = [profile.largest.rows for profile in manifest.profiles["unet"] if profile.takes(Shape(1, height, width, 1))]
    # A size that no profile takes goes alone, and fails alone.
    return max(rows, default=2) // 2


def require_finite(graph: str, output: np.ndarray) -> np.ndarray:
    """Give it one picture's rows, so that the others in its batch go on. Further on, NaN would turn to black."""
    if not np.isfinite(output).all():
        raise ServerError(
            f"the {graph}'s numbers overflowed; try another scheduler or a lower guidance_scale, "
            "or if the pipeline is fp16, export it with --precision fp32"
        )
    return output
