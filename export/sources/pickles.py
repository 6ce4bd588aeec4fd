"""Reads the tensors of a PyTorch pickle, and runs none of its code."""

import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from ..errors import ExportError


class _Ignored:
    """Stands in for a class or function that the pickle names, such as a trainer's callback."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _PlainDict:
    """Stands in for a kind of dictionary. PyTorch's reader puts items only in the plain kinds."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def read_pickle(path: Path) -> dict[str, Any]:
    """Returns the tensors in a pickle, by name."""
    try:
        content = _load(path)
    except Exception as error:  # A damaged pickle can raise anything.
        raise ExportError(
            f"{path.name} is damaged, or holds code beside its tensors, which is never run; use a .safetensors file"
        ) from error
    # A trainer's checkpoint and an embedding each keep their tensors a level down.
    for holder in ("state_dict", "string_to_param"):
        if isinstance(content, dict) and isinstance(content.get(holder), dict):
            content = content[holder]
    if not isinstance(content, dict):
        return {}
    # The original textual inversions are a `ParameterDict`, which has its tensors in this attribute.
    content = getattr(content, "_parameters", content)
    return {str(name): value.detach() for name, value in content.items() if isinstance(value, torch.Tensor)}


def _load(path: Path) -> Any:
    """Loads a pickle with `weights_only`, which never runs its code.

    That mode refuses a file that names anything but tensors, so each other name is given a harmless stand-in.
    """
    if not zipfile.is_zipfile(path):
        return torch.load(path, "cpu", weights_only=True)
    stand_ins: list[tuple[type, str]] = []
    for name in torch.serialization.get_unsafe_globals_in_checkpoint(path):
        if name.lower().endswith("dict"):
            stand_ins.append((_PlainDict, name))
        else:
            stand_ins.append((_Ignored, name))
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, "cpu", weights_only=True, mmap=True)
