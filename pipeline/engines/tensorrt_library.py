"""Finds TensorRT. Run as a script, it prints the version of the system's own library."""

import ctypes
import ctypes.util
import importlib
import sys
from contextlib import suppress
from typing import Any


def import_tensorrt() -> Any:
    """Imports TensorRT, or raises ImportError. Our image has only its bindings, which use Triton's own library."""
    with suppress(ModuleNotFoundError):
        return importlib.import_module("tensorrt")
    return importlib.import_module("tensorrt_bindings")


def tensorrt_version(trt: Any) -> str:
    """Returns the version of the library that the bindings loaded, which need not be their own."""
    try:
        return library_version(f"libnvinfer.so.{trt.__version__.partition('.')[0]}")
    except (OSError, AttributeError):
        return trt.__version__


def library_version(library: str) -> str:
    loaded = ctypes.CDLL(library)
    return ".".join(
        str(getattr(loaded, f"getInferLib{part}Version")()) for part in ("Major", "Minor", "Patch", "Build")
    )


if __name__ == "__main__":
    candidates = [*sys.argv[1:], ctypes.util.find_library("nvinfer") or "libnvinfer.so"]
    print(library_version(candidates[0]))
