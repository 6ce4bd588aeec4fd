"""Loads a source's tokenizers, and adds a word for each textual inversion."""

from pathlib import Path
from typing import NamedTuple

import torch
from tokenizers import AddedToken
from transformers import CLIPTokenizer

from ...errors import ExportError
from ..source import Source
from .embeddings import read_embeddings


class Vocabulary(NamedTuple):
    """A text encoder's tokenizer, and the words and token vectors that were added to it."""

    tokenizer: CLIPTokenizer
    words: list[str]
    # The added vectors, by token id.
    new_vectors: dict[int, torch.Tensor]


def tokenizer_folder(source: Source, encoder: str) -> Path:
    """Returns the folder of a text encoder's tokenizer. Raises ExportError if that has no vocabulary."""
    folder = source.folder / encoder.replace("text_encoder", "tokenizer")
    # Without these, transformers makes a tokenizer that knows no words.
    if not ((folder / "tokenizer.json").is_file() or (folder / "vocab.json").is_file()):
        raise ExportError(f"{source.label} is not a whole diffusers pipeline: {folder.name}/ has no vocabulary")
    return folder


def load_vocabulary(source: Source, encoder: str) -> Vocabulary:
    tokenizer, words = CLIPTokenizer.from_pretrained(tokenizer_folder(source, encoder)), []
    new_vectors: dict[int, torch.Tensor] = {}
    for path, word, by_encoder in read_embeddings(source):
        vectors = by_encoder[encoder]
        words.append(word)
        # The tokenizer lowers a prompt's case.
        names = [word.lower(), *(f"{word.lower()}_{number}" for number in range(1, len(vectors)))]
        if not tokenizer.get_vocab().keys().isdisjoint({*names, f"{names[0]}</w>"}):
            raise ExportError(
                f"The model already knows the word {word!r}; choose one with --embedding {path.name}:WORD"
            )
        tokenizer.add_tokens([AddedToken(name, single_word=True, normalized=True) for name in names])
        new_vectors.update(zip(tokenizer.convert_tokens_to_ids(names), vectors, strict=True))
    return Vocabulary(tokenizer, words, new_vectors)


def add_vectors(table: torch.nn.Embedding, new_vectors: dict[int, torch.Tensor]) -> None:
    """Grows a text encoder's embedding table to hold the new tokens' vectors."""
    if new_vectors:
        missing = max(0, max(new_vectors) + 1 - len(table.weight))
        weight = torch.nn.functional.pad(table.weight, (0, 0, 0, missing))
        weight[list(new_vectors)] = torch.stack(list(new_vectors.values()))
        table.weight = torch.nn.Parameter(weight, requires_grad=False)
