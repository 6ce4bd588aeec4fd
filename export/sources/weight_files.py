"""Reads files of tensors. A pickle can run code as it is read, so one is opened only if the user allows it."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..errors import ExportError

WEIGHT_SUFFIXES = (".safetensors", ".sft", ".ckpt", ".pt", ".pth", ".bin", ".gguf")
# PyTorch writes a zip, and once wrote a bare pickle.
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04")
# The first bytes of files that users mistake for weights, each with what to tell the user.
_OTHER_FILES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the weights; run `git lfs pull`",
    b"<": "is a web page, not the weights; download it again, signed in if the site asks for that",
    b"\0\x05\x16\x07": "is macOS's notes on a file, not the weights; give the one without `._` in its name",
    b"GGUF": "is in GGUF, which can't be served; download the .safetensors file",
}
_TENSORS_AT_ONCE = 64

Shapes = dict[str, tuple[int, ...]]


def read_shapes(path: Path, allow_pickle: bool) -> Shapes:
    """Returns the shape of every tensor, or raises ExportError saying what is wrong with the file.

    It is quick and needs no torch, unless the file is a pickle.
    """
    if _is_pickle(path):
        if not allow_pickle:
            raise ExportError(
                f"{path.name} is a pickle, which can hold code; use a .safetensors file, "
                "or pass --allow-pickle if you trust it"
            )
        return {name: tuple(tensor.shape) for name, tensor in read_tensors(path).items()}
    try:
        with safe_open(path, "numpy") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in list(file.keys())}
    except (SafetensorError, OSError) as error:
        start = _start_of(path).lstrip()
        for mark, problem in _OTHER_FILES.items():
            if start.startswith(mark):
                raise ExportError(f"{path.name} {problem}") from error
        raise ExportError(
            f"{path.name} is not a whole .safetensors file ({str(error)[:120]}); download it again"
        ) from error


def read_tensors(path: Path, prefixes: tuple[str, ...] = ("",)) -> dict[str, Any]:
    """Reads the tensors whose names have one of these prefixes. `read_shapes` must have accepted the file first."""
    if _is_pickle(path):
        return {name: tensor for name, tensor in _unpickle(path).items() if name.startswith(prefixes)}
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in list(file.keys()) if name.startswith(prefixes)}


def read_tensors_as(dtype: Any, path: Path, prefixes: tuple[str, ...] = ("",)) -> dict[str, Any]:
    """Reads as `read_tensors` does, and converts to a torch dtype.

    What has been read of a file stays in memory until the file is closed, so this closes it every few tensors.
    """
    if _is_pickle(path):
        return {name: tensor.to(dtype) for name, tensor in read_tensors(path, prefixes).items()}
    names = [name for name in read_shapes(path, False) if name.startswith(prefixes)]
    tensors: dict[str, Any] = {}
    for start in range(0, len(names), _TENSORS_AT_ONCE):
        with safe_open(path, "pt") as file:
            tensors |= {name: file.get_tensor(name).to(dtype) for name in names[start : start + _TENSORS_AT_ONCE]}
    return tensors


def is_mostly_fp16(path: Path, prefixes: tuple[str, ...] = ("",)) -> bool:
    """Tells whether most of the tensors with these prefixes are stored in fp16."""
    if _is_pickle(path):
        return False
    with safe_open(path, "numpy") as file:
        dtypes = [file.get_slice(name).get_dtype() for name in list(file.keys()) if name.startswith(prefixes)]
    return 2 * dtypes.count("F16") > len(dtypes)


def read_metadata(path: Path) -> dict[str, str]:
    """Returns the metadata in a safetensors header. A pickle has none."""
    if _is_pickle(path):
        return {}
    with safe_open(path, "numpy") as file:
        return file.metadata() or {}


def find_files(folder: Path, pattern: str) -> list[Path]:
    """Returns the files that match, without hidden ones.

    On a foreign disk or in an archive, macOS puts a `._` file beside each of the user's.
    """
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _unpickle(path: Path) -> dict[str, Any]:
    from .pickles import read_pickle  # It imports torch.

    return read_pickle(path)


def _is_pickle(path: Path) -> bool:
    start = _start_of(path)
    # A safetensors file starts with its header's length, which may look like anything, and then a brace.
    return start.startswith(_PICKLE_STARTS) and start[4:9] != b"\0\0\0\0{"


def _start_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(64)
    except OSError as error:
        raise ExportError(f"{path} can't be read ({error.strerror}); check the path") from error
