"""The text encoder's outputs for the chunks of prompts that came last. Most requests share a negative prompt."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable

import numpy as np

# 280 chunks of SD 1.5's.
_MOST_BYTES = 64 * 2**20


class PromptCache:
    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self._most_bytes = most_bytes
        self._known: OrderedDict[bytes, np.ndarray] = OrderedDict()

    async def encode(self, chunks: np.ndarray, encoder: Callable[[np.ndarray], Awaitable[np.ndarray]]) -> np.ndarray:
        """`chunks` has a row of token ids for each. `encoder` gets those that are new, once each."""
        by_key = {chunk.tobytes(): chunk for chunk in chunks}
        found = {key: self._known[key] for key in by_key if key in self._known}
        if new := [key for key in by_key if key not in found]:
            encoded = await encoder(np.stack([by_key[key] for key in new]))
            # Copies, since a row would keep its whole batch in memory.
            found.update(zip(new, map(np.copy, encoded), strict=True))
        for key, text in found.items():
            self._known[key] = text
            self._known.move_to_end(key)
            while len(self._known) * text.nbytes > self._most_bytes:
                self._known.popitem(last=False)
        return np.stack([found[chunk.tobytes()] for chunk in chunks])
