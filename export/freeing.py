"""Gives memory back between the stages of an export, each of which holds a graph's weights two or three times."""

import ctypes
import gc
from contextlib import suppress

import torch

# glibc's name for the size from which a block is mapped by itself, and so goes back to the system once it is freed.
_M_MMAP_THRESHOLD = -3


def free_large_blocks_at_once() -> None:
    """Makes glibc give large blocks back to the system as soon as they are freed.

    By default it keeps freed blocks of up to 32 MB, which adds a quarter to the peak of a TensorRT build.
    """
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 * 1024)


def release_memory() -> None:
    """Gives back the unused memory that Python, PyTorch on a GPU and glibc keep for later."""
    gc.collect()
    torch.cuda.empty_cache()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
