"""Keeps the most recently used LoRAs in memory, laid out as the graphs take them: on the host, and on a GPU too."""

import threading

import torch
from cachetools import LRUCache

from ..engines import Tensors
from ..engines.device import Device
from .files import Factors, StoredLora
from .layout import LoraLayer, LoraLayout


class LoraCache:
    """Threads may share it. A LoRA is [rank, width] for each of the graphs' inputs that it has a layer in."""

    def __init__(self, layout: LoraLayout, device: Device, host_bytes: int, device_bytes: int) -> None:
        self._layout, self._device = layout, device
        # Both are by digest.
        self._on_host: LRUCache[str, Tensors] = LRUCache(host_bytes, getsizeof=_size_of)
        self._on_device: LRUCache[str, Tensors] = LRUCache(device_bytes, getsizeof=_size_of)
        self._lock = threading.Lock()

    def on_host(self, lora: StoredLora) -> Tensors:
        """Returns its factors. If they aren't cached it reads the file, which can take a second."""
        with self._lock:
            factors = self._on_host.get(lora.digest)
        if factors is None:
            factors = _lay_out(lora, self._layout)
            with self._lock:
                self._on_host[lora.digest] = factors
        return factors

    def on_device(self, lora: StoredLora) -> Tensors:
        """Returns its factors on the device. Only a thread that has activated the device may call this."""
        if self._device.is_cpu:
            return self.on_host(lora)
        with self._lock:
            factors = self._on_device.get(lora.digest)
        if factors is None:
            factors = {name: self._device.upload(tensor) for name, tensor in self.on_host(lora).items()}
            with self._lock:
                self._on_device[lora.digest] = factors
        return factors


def _size_of(factors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in factors.values())


def _lay_out(lora: StoredLora, layout: LoraLayout) -> Tensors:
    dtype = getattr(torch, layout.dtype)
    laid_out = {name: torch.zeros(rank, layout.widths[name], dtype=dtype) for name, rank in lora.ranks(layout).items()}
    for name, factors in lora.read():
        layer = layout.layers[name]
        down, up = _balanced(factors, layer)
        laid_out[layer.input_name][: len(down), layer.down] = down
        laid_out[layer.input_name][: len(down), layer.up] = up
    return laid_out


def _balanced(factors: Factors, layer: LoraLayer) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns `down` with its channels last and `up` transposed, with the scale shared out to make them equally large.

    A trained `up` times its alpha is often too small for fp16 to hold well.
    """
    down, up = torch.from_numpy(factors.down).float(), torch.from_numpy(factors.up).float().T * factors.scale
    down = down.unflatten(1, (layer.weight_shape[1], -1)).mT.flatten(1)
    down_size, up_size = float(down.abs().max()), float(up.abs().max())
    if not (down_size and up_size):
        return down, up
    ratio = (up_size / down_size) ** 0.5
    return down * ratio, up / ratio
