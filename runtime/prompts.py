"""Prompts to CLIP's token ids, in chunks so that long prompts count."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from .manifest import MAX_CHUNKS, Architecture


class PromptTokenizer:
    """Keeps nothing between calls, so threads may share it."""

    def __init__(self, path: Path, architecture: Architecture) -> None:
        self._tokenizer = Tokenizer.from_file(str(path))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._architecture = architecture

    def tokenize(self, prompts: dict[str, str]) -> tuple[np.ndarray, list[str]]:
        """Ids shaped [prompts, chunks, text length], and a warning for each input that was cut."""
        clip = self._architecture
        room = clip.text_length - 2
        tokens = {name: self._tokenizer.encode(text, add_special_tokens=False).ids for name, text in prompts.items()}
        chunks = min(MAX_CHUNKS, max(1, *(-(-len(ids) // room) for ids in tokens.values())))
        result = np.full((len(tokens), chunks, clip.text_length), clip.pad_token, dtype=np.int64)
        for row, ids in enumerate(tokens.values()):
            for chunk in range(chunks):
                framed = [clip.start_token, *ids[chunk * room : (chunk + 1) * room], clip.end_token]
                result[row, chunk, : len(framed)] = framed
        warnings = [
            f"{name} has {len(ids)} tokens, and only the first {MAX_CHUNKS * room} were used"
            for name, ids in tokens.items()
            if len(ids) > MAX_CHUNKS * room
        ]
        return result, warnings
