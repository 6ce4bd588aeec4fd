"""Prompts to CLIP's token ids, in chunks so that long prompts count."""

import re
from collections.abc import Iterator
from itertools import accumulate, count, takewhile
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from ..models.architecture import Architecture
from ..spec.graph_inputs import Arrays
from ..spec.manifest import MAX_CHUNKS, TOKENIZER_FILES
from .emphasis import Phrase, read_emphasis

# A token's id and weight.
Tokens = list[tuple[int, float]]

_NETWORK_TAG = re.compile(r"<(?:lora|lyco|hypernet):")


class _Vocabulary:
    def __init__(self, path: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(path))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        added = {token.content: number for number, token in self._tokenizer.get_added_tokens_decoder().items()}
        # An embedding of several vectors is the tokens `word`, `word_1` and so on, and its word stands for them all.
        self._followers = {
            number: [added[name] for name in takewhile(added.__contains__, (f"{word}_{n}" for n in count(1)))]
            for word, number in added.items()
        }

    def encode(self, phrases: list[Phrase]) -> Tokens:
        return [
            (each, weight)
            for text, weight in phrases
            for number in self._tokenizer.encode(text, add_special_tokens=False).ids
            for each in (number, *self._followers.get(number, ()))
        ]


class PromptTokenizer:
    """Keeps nothing between calls, so threads may share it."""

    def __init__(self, model_folder: Path, architecture: Architecture) -> None:
        files = TOKENIZER_FILES[: len(architecture.pad_tokens)]
        self._vocabularies = [_Vocabulary(model_folder / file) for file in files]
        self._architecture, self._room = architecture, architecture.text_length - 2

    def tokenize(self, prompts: dict[str, str], syntax: str = "plain") -> tuple[Arrays, list[str]]:
        """`token_ids` and any `token_weights`, shaped [prompts, chunks, encoders x text length]; and warnings."""
        clip, warnings = self._architecture, []
        chunked = [list(self._chunks(name, text, syntax)) for name, text in prompts.items()]
        shape = (len(prompts), min(MAX_CHUNKS, max(map(len, chunked))), len(clip.pad_tokens), clip.text_length)
        ids, weights = np.empty(shape, np.int64), np.ones(shape, np.float32)
        ids[:] = np.array(clip.pad_tokens)[:, None]
        for row, chunk, encoder in np.ndindex(shape[:3]):
            tokens = chunked[row][chunk][encoder] if chunk < len(chunked[row]) else []
            framed = [(clip.start_token, 1), *tokens, (clip.end_token, 1)]
            ids[row, chunk, encoder, : len(framed)] = [number for number, _ in framed]
            weights[row, chunk, encoder, : len(framed)] = [weight for _, weight in framed]
        for (name, text), chunks in zip(prompts.items(), chunked, strict=True):
            if len(chunks) > MAX_CHUNKS:
                counts = list(accumulate(max(map(len, chunk)) for chunk in chunks))
                warnings.append(
                    f"{name} has {counts[-1]} tokens, and only the first {counts[MAX_CHUNKS - 1]} were used"
                )
            if _NETWORK_TAG.search(text):
                warnings.append(f"{name} has a tag such as <lora:...>, which was read as words; use export's --lora")
        arrays: Arrays = {"token_ids": ids, **({"token_weights": weights} if (weights != 1).any() else {})}
        return {name: array.reshape(*shape[:2], -1) for name, array in arrays.items()}, warnings

    def _chunks(self, name: str, text: str, syntax: str) -> Iterator[list[Tokens]]:
        """Each has the tokens for every encoder. Their vocabularies split a few words differently."""
        for phrases in read_emphasis(name, text) if syntax == "a1111" else [[Phrase(text, 1)]]:
            tokens = [vocabulary.encode(phrases) for vocabulary in self._vocabularies]
            for start in range(0, max(1, *map(len, tokens)), self._room):
                yield [each[start : start + self._room] for each in tokens]
