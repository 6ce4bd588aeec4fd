"""Calls to a graph that serve several pictures."""

import re
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from ..client.errors import ServerError
from ..client.fields import MAX_ROWS
from .models.architecture import UNETS
from .request.sizes import Size
from .spec.manifest import TEXT_ROWS, Manifest
from .spec.profiles import Shape

Tensors = dict[str, np.ndarray]
# Every graph has this one. The UNet has its deep features too, which travel only when they are asked for.
OUTPUT = ("output",)
OUTPUT_AND_FEATURES = ("output", "features")

# How long a graph's calls stay small after one ran out of memory.
SECONDS_OF_CAUTION = 600
# As ONNX Runtime, CUDA and its libraries, TensorRT, and Triton's shared memory put it.
_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|bad_alloc|failed to allocate|_ALLOC_FAILED|increase the shared mem", re.I)


class OutOfMemoryError(ServerError):
    def __init__(self, graph: str) -> None:
        super().__init__(f"the {graph} ran out of memory; ask for a smaller picture, or free some memory")


def is_out_of_memory(message: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(message))


def run_together(graph: Callable[[Tensors], Tensors], calls: Sequence[Tensors]) -> list[Tensors]:
    """Makes one call of several whose tensors differ only in their rows, and gives each its own rows back."""
    if len(calls) == 1:
        return [graph(calls[0])]
    outputs = graph({name: np.concatenate([call[name] for call in calls]) for name in calls[0]})
    ends = list(accumulate((len(next(iter(call.values()))) for call in calls), initial=0))
    return [{name: output[start:end] for name, output in outputs.items()} for start, end in pairwise(ends)]


def graph_rows(graph: str, manifest: Manifest) -> int:
    """The most rows in one call."""
    if manifest.profiles:
        return manifest.profiles[graph][0].largest.rows
    limits = manifest.limits
    # The dynamic batcher doesn't know sizes, so the VAE's batch must fit in memory at the largest.
    vae_rows = min(MAX_ROWS, limits.max_call_area // limits.max_area)
    unet_rows = manifest.architecture.guided_rows * limits.max_batch
    return {"text_encoder": TEXT_ROWS, "safety_checker": MAX_ROWS, **dict.fromkeys(UNETS, unet_rows)}.get(
        graph, vae_rows
    )


def unet_capacity(manifest: Manifest, size: Size, on_gpu: bool) -> int:
    """How many pictures of this padded size fit in one call to the UNet."""
    limits = manifest.limits
    if not on_gpu:
        return max(1, min(limits.max_batch, limits.max_call_area // (size[0] * size[1])))
    width, height = (side // manifest.architecture.vae_scale for side in size)
    rows = [profile.largest.rows for profile in manifest.profiles["unet"] if profile.takes(Shape(1, height, width, 1))]
    # A size that no profile takes goes alone, and fails alone.
    return max(1, max(rows, default=0) // manifest.architecture.guided_rows)


def require_finite(graph: str, output: np.ndarray) -> np.ndarray:
    """Give it one picture's rows, so that the others in its batch go on. Further on, NaN would turn to black."""
    if not np.isfinite(output).all():
        raise ServerError(
            f"the {graph}'s numbers overflowed; try another scheduler or a lower guidance_scale, "
            "or if the pipeline is fp16, export it with --precision fp32"
        )
    return output
