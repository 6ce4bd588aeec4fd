"""Reads Triton's tensors, wherever they are."""

from typing import Any

import numpy as np


def to_host(tensor: Any) -> np.ndarray:
    """Returns a tensor as an array. Triton is asked to put it on the CPU, but may leave it on a GPU."""
    if tensor.is_cpu():
        return tensor.as_numpy()
    import torch  # Large, and seldom needed.

    return torch.from_dlpack(tensor).cpu().numpy()
