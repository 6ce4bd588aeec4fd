"""Tokenises prompts in chunks of the text encoders' length, so that every word of a long prompt counts."""

import math
import re
from collections.abc import Iterator
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from ...client.errors import InvalidRequestError
from ...client.loras import without_tags
from ..spec.capacity import max_text_chunks
from ..spec.graph_inputs import Arrays
from ..spec.manifest import TOKENIZER_FILES, Manifest
from .editing import EditedPrompt
from .emphasis import Phrase, read_emphasis
from .prompt_format import PromptFormat

# A token's id and weight.
Tokens = list[tuple[int, float]]

_NETWORK_TAG = re.compile(r"<(?:lora|lyco|hypernet):")
# Every version of an edited prompt is encoded at the start, and stays on the device.
_MAX_CHUNKS_IN_ALL_VERSIONS = 128


class _Vocabulary:
    """One text encoder's tokenizer, with any textual inversions that export added to it."""

    def __init__(self, path: Path, prompt_format: PromptFormat) -> None:
        self.format = prompt_format
        self._tokenizer = Tokenizer.from_file(str(path))
        # To a chat model, a prompt that spells out one of the template's own tokens is still only text.
        self._tokenizer.encode_special_tokens = prompt_format.chat_opening is not None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        added = {token.content: number for number, token in self._tokenizer.get_added_tokens_decoder().items()}
        # An embedding of several vectors is the tokens `word`, `word_1` and so on, and its word stands for them all.
        self._followers = {
            number: [added[name] for name in takewhile(added.__contains__, (f"{word}_{n}" for n in count(1)))]
            for word, number in added.items()
        }

    def encode(self, phrases: list[Phrase]) -> Tokens:
        if opening := self.format.chat_opening:
            phrases = [Phrase(opening + "".join(text for text, _ in phrases), 1)]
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
        formats, self._takes_emphasis = manifest.architecture.prompt_formats, manifest.architecture.takes_emphasis
        self._vocabularies = [
            _Vocabulary(model_folder / file, each) for file, each in zip(TOKENIZER_FILES, formats, strict=False)
        ]
        # Beside T5, CLIP reads only the start of a prompt.
        self._tokens_per_chunk = max(each.capacity for each in formats)
        self._max_chunks = max_text_chunks(manifest)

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
        ids, weights = [], []
        for encoder, layout in enumerate(vocabulary.format for vocabulary in self._vocabularies):
            ids.append(np.full((len(chunked), chunks, layout.length), layout.pad_token, np.int64))
            weights.append(np.ones(ids[-1].shape, np.float32))
            start, end = ([(number, 1.0) for number in each] for each in (layout.start_tokens, layout.end_tokens))
            for prompt, chunk in np.ndindex(len(chunked), chunks):
                tokens = chunked[prompt][chunk][encoder] if chunk < len(chunked[prompt]) else []
                framed = [*start, *tokens, *end]
                ids[-1][prompt, chunk, : len(framed)] = [number for number, _ in framed]
                weights[-1][prompt, chunk, : len(framed)] = [weight for _, weight in framed]
        arrays: Arrays = {"token_ids": np.concatenate(ids, axis=2)}
        if any((each != 1).any() for each in weights):
            arrays["token_weights"] = np.concatenate(weights, axis=2)
        return arrays

    def _chunk_prompt(self, name: str, text: str, syntax: str) -> list[list[Tokens]]:
        chunks = list(self._chunks(name, text, syntax))
        if len(chunks) > self._max_chunks == 1:
            raise InvalidRequestError(
                f"{name} must be at most {self._tokens_per_chunk} tokens, all that this model reads; shorten it"
            )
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
        if not self._takes_emphasis:
            sections = [[_as_plain_text(name, sections)]]
        for phrases in sections:
            tokens = [(vocabulary.encode(phrases), vocabulary.format.capacity) for vocabulary in self._vocabularies]
            longest = max(len(each) for each, capacity in tokens if capacity == self._tokens_per_chunk)
            for chunk in range(max(1, math.ceil(longest / self._tokens_per_chunk))):
                yield [each[chunk * capacity : (chunk + 1) * capacity] for each, capacity in tokens]


def _as_plain_text(name: str, sections: list[list[Phrase]]) -> Phrase:
    if len(sections) > 1 or any(weight != 1 for _, weight in sections[0]):
        raise InvalidRequestError(
            f"{name} has weights or BREAK, which this model can't use; of a1111's syntax it takes prompt editing "
            "and LoRA tags. Say in words what matters most"
        )
    return Phrase("".join(text for text, _ in sections[0]), 1)
