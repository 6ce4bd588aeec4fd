"""Computes in fp32 with a model whose weights are in 16 bits, without a second copy of them all."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class UpcastToFp32(TorchFunctionMode):
    """Within this context, each PyTorch operation gets fp32 copies of its fp16 and bf16 arguments."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return function(*map(_upcast, args), **{name: _upcast(value) for name, value in (kwargs or {}).items()})


def _upcast(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16):
        return value.float()
    return value
