"""Tokenises prompts for CLIP, in chunks of its length, so that every word of a long prompt counts."""

import re
from collections.abc import Iterator
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from ...client.errors import InvalidRequestError
from ..loras.selection import without_tags
from ..spec.capacity import max_text_chunks
from ..spec.graph_inputs import Arrays
from ..spec.manifest import TOKENIZER_FILES, Manifest
from .editing import EditedPrompt
from .emphasis import Phrase, read_emphasis

# A token's id and weight.
Tokens = list[tuple[int, float]]

_NETWORK_TAG = re.compile(r"<(?:lora|lyco|hypernet):")
# Every version of an edited prompt is encoded at the start, and stays on the device.
_MAX_CHUNKS_IN_ALL_VERSIONS = 128


class _Vocabulary:
    """One text encoder's tokenizer, with any textual inversions that export added to it."""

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


def check_prompt(name: str, text: str, syntax: str) -> None:
    """Rejects syntax that is meant as an instruction, but that the server would treat as plain words."""
    if (name, syntax) == ("prompt", "a1111"):
        text = without_tags(text)
    if _NETWORK_TAG.search(text):
        raise InvalidRequestError(
            f"{name} has a tag that the server can't apply there; name LoRAs in the input loras, "
            "or write <lora:NAME:SCALE> in a request's prompt and set prompt_syntax to a1111"
        )
    if syntax == "a1111":
        read_emphasis(name, text)
        EditedPrompt(name, text)
        if re.search(r"\bAND\b", text):
            raise InvalidRequestError(f"{name} has AND, and the server can't combine prompts; write and, or BREAK")


class PromptTokenizer:
    """Tokenises for all of a pipeline's text encoders. It keeps nothing between calls, so threads may share it."""

    def __init__(self, model_folder: Path, manifest: Manifest) -> None:
        self._architecture = architecture = manifest.architecture
        files = TOKENIZER_FILES[: len(architecture.pad_tokens)]
        self._vocabularies = [_Vocabulary(model_folder / file) for file in files]
        self._tokens_per_chunk, self._max_chunks = architecture.text_length - 2, max_text_chunks(manifest)

    def tokenize(self, prompts: dict[str, str], syntax: str = "plain", steps: int = 1) -> dict[str, Any]:
        """Returns a job's `token_ids`, and its `token_weights` and `prompt_versions` if it needs them."""
        by_step = [tuple(prompts.values())]
        if syntax == "a1111":
            by_step = list(zip(*(EditedPrompt(*each).by_step(steps) for each in prompts.items()), strict=True))
        versions = list(dict.fromkeys(by_step))
        chunked, most = [], 0
        for version in versions:
            chunked += [self._chunk_prompt(name, text, syntax) for name, text in zip(prompts, version, strict=True)]
            most = max(map(len, chunked))
            if len(versions) * most > _MAX_CHUNKS_IN_ALL_VERSIONS:
                raise InvalidRequestError(
                    f"prompt editing may make at most {_MAX_CHUNKS_IN_ALL_VERSIONS} chunks of "
                    f"{self._tokens_per_chunk} tokens, and this makes {len(versions)} versions of {most}; "
                    "edit it in fewer places"
                )
        arrays = self._frame(chunked, most)
        if len(versions) > 1:
            return {**arrays, "prompt_versions": [versions.index(each) for each in by_step]}
        return arrays

    def _frame(self, chunked: list[list[list[Tokens]]], chunks: int) -> Arrays:
        """Pads each prompt to that many chunks, and gives each chunk its start token, end token and padding."""
        clip = self._architecture
        shape = (len(chunked), chunks, len(clip.pad_tokens), clip.text_length)
        ids, weights = np.empty(shape, np.int64), np.ones(shape, np.float32)
        ids[:] = np.array(clip.pad_tokens)[:, None]
        for prompt, chunk, encoder in np.ndindex(shape[:3]):
            tokens = chunked[prompt][chunk][encoder] if chunk < len(chunked[prompt]) else []
            framed = [(clip.start_token, 1), *tokens, (clip.end_token, 1)]
            ids[prompt, chunk, encoder, : len(framed)] = [number for number, _ in framed]
            weights[prompt, chunk, encoder, : len(framed)] = [weight for _, weight in framed]
        arrays: Arrays = {"token_ids": ids}
        if (weights != 1).any():
            arrays["token_weights"] = weights
        return {name: array.reshape(*shape[:2], -1) for name, array in arrays.items()}

    def _chunk_prompt(self, name: str, text: str, syntax: str) -> list[list[Tokens]]:
        chunks = list(self._chunks(name, text, syntax))
        if len(chunks) > self._max_chunks:
            raise InvalidRequestError(
                f"{name} must fit in {self._max_chunks} chunks of {self._tokens_per_chunk} tokens "
                f"({self._max_chunks * self._tokens_per_chunk:,} tokens), and this one takes {len(chunks)}; shorten it"
            )
        return chunks

    def _chunks(self, name: str, text: str, syntax: str) -> Iterator[list[Tokens]]:
        """Yields each chunk's tokens for every encoder, whose vocabularies split a few words differently."""
        sections = [[Phrase(text, 1)]]
        if syntax == "a1111":
            sections = read_emphasis(name, text)
        for phrases in sections:
            tokens = [vocabulary.encode(phrases) for vocabulary in self._vocabularies]
            for start in range(0, max(1, *map(len, tokens)), self._tokens_per_chunk):
                yield [each[start : start + self._tokens_per_chunk] for each in tokens]
