"""Finds whether a graph can be computed in fp16.

ONNX Runtime's CPU provider computes fp16 graphs in fp32, so the check against PyTorch can't tell.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...pipeline.models.modules import GraphModule
from .graphs import stress_inputs
from .upcasting import UpcastToFp32

# Half of fp16's range, since real inputs go further than the samples.
FP16_SAFE_PEAK = 65504 / 2
# Attention masks hold their type's lowest number, whichever type that is.
_MASK_VALUE = 1e30


class _PeakWatcher(TorchFunctionMode):
    """Within this context, `peak` follows the largest value in any tensor that PyTorch computes."""

    peak = 0.0
    counts_scores = True

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.scaled_dot_product_attention and self.counts_scores:
            # PyTorch doesn't expose the attention scores, but in the exported graph they are fp16 too.
            query, key = args[:2] or (kwargs["query"], kwargs["key"])
            self._record(query @ key.transpose(-1, -2) * query.shape[-1] ** -0.5)
        result = function(*args, **kwargs)
        # What `empty` and its kin return is whatever the memory held.
        if isinstance(result, torch.Tensor) and "empty" not in getattr(function, "__name__", ""):
            self._record(result)
        return result

    def _record(self, tensor: torch.Tensor) -> None:
        if tensor.is_floating_point() and tensor.numel():
            magnitudes = tensor.abs()
            self.peak = max(self.peak, float(magnitudes.where(magnitudes < _MASK_VALUE, 0).max()))


def peak_value(graph: GraphModule) -> float:
    """Returns the largest number that the graph makes on the way to its output, when it is computed in fp32."""
    samples = stress_inputs(graph)
    attentions = [layer for name, layer in graph.named_modules() if name.endswith(("attn1", "attn2"))]
    with UpcastToFp32(), _PeakWatcher() as watcher:
        watcher.counts_scores = not (attentions and all(layer.upcast_attention for layer in attentions))
        for inputs in samples:
            outputs = graph(*inputs)
            if not (outputs if isinstance(outputs, torch.Tensor) else outputs[0]).isfinite().all():
                return math.inf
    return watcher.peak
