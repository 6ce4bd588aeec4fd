"""Measures how far a graph's output is from what it should be."""

import numpy as np


def relative_error(output: np.ndarray, expected: np.ndarray) -> float:
    """Returns the root mean square of the difference, as a share of the expected output's."""
    if output.shape != expected.shape:
        return np.inf
    return float(np.linalg.norm(output - expected) / (np.linalg.norm(expected) + 1e-6))


def largest_error(output: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest difference, as a share of the expected output's largest value."""
    if output.shape != expected.shape:
        return np.inf
    return float(np.abs(output - expected).max() / max(np.abs(expected).max(), 1e-6))
