"""Caches the text encoder's output for the most recent chunks of prompts. Most requests share a negative prompt."""

import threading
from collections.abc import Sequence

import torch
from cachetools import LRUCache
from torch import Tensor

from ..engines import OUTPUT, Engine, Tensors
from ..engines.device import Device
from ..models.architecture import Architecture

# On the device. It holds 280 chunks of SD 1.5's.
CACHE_BYTES = 64 * 2**20


class CachedTextEncoder:
    """An engine that wraps the text encoder's, and has it encode only new chunks. It takes its inputs on the host.

    A chunk is new unless all its inputs have been seen together, so other LoRAs make it another chunk.
    """

    def __init__(
        self,
        encoder: Engine,
        device: Device,
        batch_size: int = Architecture.text_batch_size,
        max_bytes: int = CACHE_BYTES,
    ) -> None:
        self._batch_size = batch_size
        self._encoder = encoder
        self._device = device
        self._cache: LRUCache[bytes, Tensor] = LRUCache(max_bytes, getsizeof=lambda embedding: embedding.nbytes)
        self._lock = threading.Lock()

    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        arrays = [tensor.numpy() for tensor in inputs.values()]
        keys = [b"".join(part.tobytes() for part in chunk) for chunk in zip(*arrays, strict=True)]
        with self._lock:
            embeddings = {key: self._cache[key] for key in keys if key in self._cache}
        # By key, so that a chunk which comes twice is encoded once.
        new_indices = list({key: index for index, key in enumerate(keys) if key not in embeddings}.values())
        for start in range(0, len(new_indices), self._batch_size):
            indices = new_indices[start : start + self._batch_size]
            batch = {name: tensor[indices] for name, tensor in inputs.items()}
            encoded = self._encoder.run(batch | {"token_ids": self._device.upload(batch["token_ids"])})["output"]
            # Copies, since a slice would keep its whole batch in memory.
            new = {keys[index]: embedding.clone() for index, embedding in zip(indices, encoded, strict=True)}
            embeddings |= new
            with self._lock:
                self._cache.update(new)
        return {"output": torch.stack([embeddings[key] for key in keys])}
