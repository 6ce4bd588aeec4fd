from typing import Any

import numpy as np


def to_host(tensor: Any) -> np.ndarray:
    """Triton copies inputs to the CPU, and the stages ask for answers there, but that is only a preference."""
    if tensor.is_cpu():
        return tensor.as_numpy()
    import torch  # Large, and seldom needed.

    return torch.from_dlpack(tensor).cpu().numpy()
