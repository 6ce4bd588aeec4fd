"""Stores a pipeline's LoRAs, each as one file in `.sdtriton/loras/<pipeline>/` of the repository.

The folder is the only list of them, so a running server follows it with no reload. It lies outside the pipeline's
models, so the LoRAs outlast an export.

A file is safetensors, with `<layer>.down`, `<layer>.up` and `<layer>.scale` for each layer. Users have these files, so
a change needs a new format version.
"""

import hashlib
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from ...client.errors import InvalidRequestError
from ...client.loras import Selection
from ..spec.manifest import LORAS_FOLDER
from .layout import LoraLayout

_FORMAT_VERSION = "1"
_SUFFIX = ".safetensors"


class Factors(NamedTuple):
    """One layer's LoRA, which adds `scale * up @ down` to its weight."""

    # [rank, inputs], where a convolution's inputs are its channels, rows and columns.
    down: np.ndarray
    # [outputs, rank]
    up: np.ndarray
    scale: float


class StoredLora:
    """An open file. It stays readable after `ops lora remove`, so a request that is under way ends as it began."""

    def __init__(self, path: Path) -> None:
        self.name = path.name.removesuffix(_SUFFIX)
        try:
            self._file = safe_open(path, "numpy")
            metadata = self._file.metadata() or {}
            if metadata["format_version"] != _FORMAT_VERSION:
                raise InvalidRequestError(f"loras has {self.name}, which a later sdtriton stored; upgrade this one")
            # A checksum of its content, which caches go by, since a name can be given to another file.
            self.digest, self.source = metadata["digest"], metadata["source"]
            self._layers = [key.removesuffix(".down") for key in list(self._file.keys()) if key.endswith(".down")]
            self._down_shapes, self._up_shapes = self._shapes("down"), self._shapes("up")
            self.rank = max(rank for rank, _ in self._down_shapes)
        except (SafetensorError, KeyError, ValueError) as error:
            raise InvalidRequestError(
                f"loras has {self.name}, whose file is damaged or was not stored by `ops lora add`; add it again"
            ) from error

    def fits(self, layout: LoraLayout) -> bool:
        """Tells whether the model has all its layers, which may change when another model is exported as this one."""
        for name, (_, inputs), (outputs, _) in zip(self._layers, self._down_shapes, self._up_shapes, strict=True):
            layer = layout.layers.get(name)
            if not layer or (layer.weight_shape[0], math.prod(layer.weight_shape[1:])) != (outputs, inputs):
                return False
        return True

    def ranks(self, layout: LoraLayout) -> dict[str, int]:
        """Returns its highest rank in each of the graphs' inputs that it has a layer in."""
        ranks: dict[str, int] = {}
        for name, (rank, _) in zip(self._layers, self._down_shapes, strict=True):
            input_name = layout.layers[name].input_name
            ranks[input_name] = max(rank, ranks.get(input_name, 0))
        return ranks

    def read(self) -> Iterator[tuple[str, Factors]]:
        for layer in self._layers:
            down, up, scale = (self._file.get_tensor(f"{layer}.{part}") for part in Factors._fields)
            yield layer, Factors(down, up, scale.item())

    def _shapes(self, part: str) -> list[list[int]]:
        return [self._file.get_slice(f"{layer}.{part}").get_shape() for layer in self._layers]


class LoraFolder:
    """The LoRAs of one pipeline. Names must match `NAME_PATTERN`."""

    def __init__(self, repository: Path, pipeline: str) -> None:
        self.path = repository / LORAS_FOLDER / pipeline

    def names(self) -> list[str]:
        return sorted(path.name.removesuffix(_SUFFIX) for path in self.path.glob(f"[!.]*{_SUFFIX}"))

    def file_of(self, name: str) -> Path:
        return self.path / f"{name}{_SUFFIX}"

    def write(self, name: str, factors: dict[str, Factors], source: str) -> None:
        """Stores a LoRA in one rename, so that a server sees either the whole file or none."""
        tensors, digest = {}, hashlib.sha256()
        for layer in sorted(factors):
            for part, values in factors[layer]._asdict().items():
                tensors[f"{layer}.{part}"] = array = np.asarray(values)
                digest.update(f"{layer}.{part} {array.dtype} {array.shape}".encode() + array.tobytes())
        metadata = {"format_version": _FORMAT_VERSION, "digest": digest.hexdigest(), "source": source}
        self.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=self.path) as folder:
            unfinished = Path(folder, "unfinished")
            with unfinished.open("wb") as file:
                file.write(safetensors.numpy.save(tensors, metadata))
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self.file_of(name))

    def open_selected(self, selection: Selection, layout: LoraLayout | None) -> list[StoredLora]:
        """Opens a request's LoRAs, and raises InvalidRequestError unless the pipeline can apply them together."""
        if not selection:
            return []
        if not layout:
            raise InvalidRequestError("loras needs a pipeline that was exported with --lora-rank")
        loras = [self._open(name, layout) for name in selection]
        if (rank := sum(lora.rank for lora in loras)) > layout.max_rank:
            ranks = ", ".join(f"{lora.name} has {lora.rank}" for lora in loras)
            raise InvalidRequestError(
                f"loras may have a rank of at most {layout.max_rank} in all, not {rank} ({ranks}); "
                "use fewer, or raise export's --lora-rank"
            )
        return loras

    def _open(self, name: str, layout: LoraLayout) -> StoredLora:
        try:
            lora = StoredLora(self.file_of(name))
        except FileNotFoundError:
            # It doesn't list the others, which may be other customers'.
            raise InvalidRequestError(
                f"loras has {name}, and the pipeline has no such LoRA; `ops lora add` adds one"
            ) from None
        if not lora.fits(layout):
            raise InvalidRequestError(f"loras has {name}, which was added for another model than the pipeline's")
        return lora
