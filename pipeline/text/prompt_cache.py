"""The text encoder's outputs for the chunks of prompts that came last. Most requests share a negative prompt."""

import threading
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

from ..engines import OUTPUT, Engine, Tensors
from ..engines.device import Device
from ..spec.manifest import TEXT_BATCH_SIZE

# On the device. It holds 280 chunks of SD 1.5's.
CACHE_BYTES = 64 * 2**20


class CachedTextEncoder:
    """An engine that takes token ids on the host, and has another encode only the chunks that are new, once each."""

    def __init__(self, encoder: Engine, device: Device, most_bytes: int = CACHE_BYTES) -> None:
        self._encoder, self._device, self._most_bytes = encoder, device, most_bytes
        self._known: OrderedDict[bytes, Tensor] = OrderedDict()
        self._lock = threading.Lock()

    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        chunks = inputs["token_ids"].numpy()
        keys = [chunk.tobytes() for chunk in chunks]
        with self._lock:
            found = {key: self._known[key] for key in keys if key in self._known}
        new = list({key: row for row, key in enumerate(keys) if key not in found}.values())
        for start in range(0, len(new), TEXT_BATCH_SIZE):
            rows = new[start : start + TEXT_BATCH_SIZE]
            encoded = self._encoder.run({"token_ids": self._device.upload(chunks[rows])})["output"]
            # Copies, since a row would keep its whole batch in memory.
            found |= {keys[row]: text.clone() for row, text in zip(rows, encoded, strict=True)}
        self._remember(found)
        return {"output": torch.stack([found[key] for key in keys])}

    def _remember(self, texts: dict[bytes, Tensor]) -> None:
        with self._lock:
            for key, text in texts.items():
                self._known[key] = text
                self._known.move_to_end(key)
                while len(self._known) * text.nbytes > self._most_bytes:
                    self._known.popitem(last=False)
