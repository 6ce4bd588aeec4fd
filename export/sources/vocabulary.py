"""A source's tokenizers, with a word for each textual inversion."""

from pathlib import Path
from typing import NamedTuple

import torch
from tokenizers import AddedToken
from transformers import CLIPTokenizer

from ..errors import ExportError
from .source import Source
from .weight_files import read_tensors

# SDXL's have a tensor for each encoder.
_XL_NAMES = {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}
# A1111's names for the tensor. Any other is the word that diffusers trained.
_NAMELESS = ("emb_params", "*", *_XL_NAMES.values())


class Vocabulary(NamedTuple):
    tokenizer: CLIPTokenizer
    words: list[str]
    # By token id.
    new_vectors: dict[int, torch.Tensor]


def load_vocabulary(source: Source, encoder: str) -> Vocabulary:
    folder = source.folder / encoder.replace("text_encoder", "tokenizer")
    # Without these, transformers makes a tokenizer that knows no words.
    if not ((folder / "tokenizer.json").is_file() or (folder / "vocab.json").is_file()):
        raise ExportError(f"{source.label} is not a whole diffusers pipeline: {folder.name}/ has no vocabulary")
    tokenizer, words = CLIPTokenizer.from_pretrained(folder), []
    new_vectors: dict[int, torch.Tensor] = {}
    for path, chosen in source.embeddings:
        trained, vectors = _read_embedding(path, source, encoder)
        words.append(word := chosen or trained)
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
    if new_vectors:
        weight = torch.nn.functional.pad(table.weight, (0, 0, 0, max(0, max(new_vectors) + 1 - len(table.weight))))
        weight[list(new_vectors)] = torch.stack(list(new_vectors.values()))
        table.weight = torch.nn.Parameter(weight, requires_grad=False)


def _read_embedding(path: Path, source: Source, encoder: str) -> tuple[str, torch.Tensor]:
    tensors, width = read_tensors(path), source.parts[encoder].config.get("hidden_size")
    if len(tensors) != 1 and tensors.keys() != set(_XL_NAMES.values()):
        raise ExportError(f"{path.name} is not a textual inversion; pass another --embedding")
    name = _XL_NAMES[encoder] if len(tensors) > 1 else next(iter(tensors))
    vectors = torch.atleast_2d(tensors[name]).float()
    if len(tensors) != len(source.text_encoders) or vectors.shape[1:] != (width,) or not len(vectors):
        raise ExportError(f"{path.name} is for another family of models than {source.label}; pass another --embedding")
    return path.stem if name in _NAMELESS else name, vectors
