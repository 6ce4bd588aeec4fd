"""Reads textual inversions: files of their own, and those that are bundled in a LoRA."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch

from ...errors import ExportError
from ..source import Source
from ..weight_files import read_tensors

BUNDLE_PREFIX = "bundle_emb."
_BUNDLED = re.compile(r"bundle_emb\.(?P<word>.+?)\.(?:string_to_param\.)?(?P<name>[^.]+)")
# SDXL's embeddings have a tensor for each encoder.
_XL_NAMES = {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}
# Trainers' names for the tensor, of which `emp_params` is OneTrainer's. Any other is the word that was trained.
_GENERIC_NAMES = ("emb_params", "emp_params", "*", *_XL_NAMES.values())

Tensors = dict[str, torch.Tensor]


class Embedding(NamedTuple):
    """A textual inversion: a new word for prompts, and the token vectors that it stands for."""

    path: Path
    word: str
    # For each text encoder, one vector for each token that the word stands for.
    vectors: Tensors


def read_embeddings(source: Source) -> list[Embedding]:
    """Returns the embeddings of `--embedding`, and then those bundled in the LoRAs. A duplicate is left out."""
    found = []
    for path, chosen in source.embeddings:
        found += _read_bundle(path, chosen, source) or [_read_file(path, chosen, source)]
    renamed = {path.resolve() for path, _ in source.embeddings}
    for path, _ in source.loras:
        if path.resolve() not in renamed:
            found += _read_bundle(path, None, source)
    embeddings: list[Embedding] = []
    for embedding in found:
        if not any(_is_same(embedding, earlier) for earlier in embeddings):
            embeddings.append(embedding)
    return embeddings


def _read_file(path: Path, chosen: str | None, source: Source) -> Embedding:
    tensors = read_tensors(path)
    vectors, word = _vectors_of(path, tensors, source), next(iter(tensors))
    if word in _GENERIC_NAMES:
        word = path.stem
    return Embedding(path, chosen or word, vectors)


def _read_bundle(path: Path, chosen: str | None, source: Source) -> list[Embedding]:
    """Returns the embeddings that are bundled in a LoRA's file. `chosen` is the user's word for them, if any."""
    by_word: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in read_tensors(path, (BUNDLE_PREFIX,)).items():
        if not (match := _BUNDLED.fullmatch(key)):
            raise ExportError(f"{path.name} holds {key}, which is no textual inversion; pass another file")
        by_word[match["word"]][match["name"]] = tensor
    embeddings = []
    for word, tensors in by_word.items():
        if chosen and len(by_word) > 1:
            word = f"{chosen}-{word}"
        elif chosen:
            word = chosen
        embeddings.append(Embedding(path, word, _vectors_of(path, tensors, source)))
    return embeddings


def _vectors_of(path: Path, tensors: Tensors, source: Source) -> Tensors:
    """Returns an embedding's vectors by text encoder, after checking that they suit the model."""
    if any(f"{name}_out" in tensors for name in _GENERIC_NAMES):
        raise ExportError(
            f"{path.name} holds one of OneTrainer's output embeddings, which replaces what the text encoder gives and "
            "can't be served; train it as an ordinary embedding"
        )
    if tensors.keys() == set(_XL_NAMES.values()):
        by_encoder = {encoder: tensors[name] for encoder, name in _XL_NAMES.items()}
    elif len(tensors) == 1:
        by_encoder = {"text_encoder": next(iter(tensors.values()))}
    else:
        raise ExportError(f"{path.name} is not a textual inversion; pass another --embedding")
    vectors = {encoder: torch.atleast_2d(tensor).float() for encoder, tensor in by_encoder.items()}
    widths = {encoder: (source.components[encoder].config.get("hidden_size"),) for encoder in source.text_encoders}
    if {encoder: matrix.shape[1:] for encoder, matrix in vectors.items() if len(matrix)} != widths:
        raise ExportError(
            f"The embedding in {path.name} is for another family of models than {source.label}; pass another file"
        )
    return vectors


def _is_same(one: Embedding, other: Embedding) -> bool:
    """Tells whether two embeddings are the same, up to rounding.

    A trainer may save a LoRA's embedding beside it too, and in another precision.
    """
    return one.word.lower() == other.word.lower() and all(
        matrix.shape == other.vectors[encoder].shape and matrix.allclose(other.vectors[encoder], rtol=0.01, atol=1e-6)
        for encoder, matrix in one.vectors.items()
    )
