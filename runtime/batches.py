from collections.abc import Callable, Sequence

import numpy as np

Tensors = dict[str, np.ndarray]


def run_together(graph: Callable[[Tensors], np.ndarray], calls: Sequence[Tensors]) -> list[np.ndarray]:
    """Makes one call of several whose tensors differ only in their rows, and gives each its own rows back."""
    output = graph({name: np.concatenate([call[name] for call in calls]) for name in calls[0]})
    rows = [len(next(iter(call.values()))) for call in calls]
    return np.split(output, np.cumsum(rows)[:-1])
