"""Lets diffusers' schedulers work on a device's tensors without ever waiting for the device.

A scheduler moves its coefficients and its noise to the latents' device. Each such copy waits until the device has ended
all its work, and so does each look at a value there, such as UniPC's when it solves its small system.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..engines.device import Device

_HOST = torch.device("cpu")


class HostCoefficients(TorchFunctionMode):
    """Inside this mode, a tensor stays on the host until it meets one on the device, and is then uploaded at once."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(each, Tensor) and not each.is_cpu for each in args):
            return function(*map(self._to_device, args), **kwargs)
        # Nothing here is on the device, so this is the making or the moving of a coefficient or of noise.
        return function(*map(_to_host, args), **{name: _to_host(each) for name, each in kwargs.items()})

    def _to_device(self, argument: Any) -> Any:
        # A kernel takes a single number from the host as it is.
        if isinstance(argument, Tensor) and argument.is_cpu and argument.ndim:
            return self._device.upload(argument)
        return argument


def _to_host(argument: Any) -> Any:
    return _HOST if isinstance(argument, torch.device) else argument
