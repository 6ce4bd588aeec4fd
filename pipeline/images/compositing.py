"""Puts the final image together from what was generated and the init image."""

import numpy as np

from ..models.architecture import Size
from ..request.job import Job


def repeat_edges(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Pads an image below and to the right, up to that size, by repeating its edges."""
    margins = [(0, size[1] - pixels.shape[0]), (0, size[0] - pixels.shape[1]), (0, 0)]
    return np.pad(pixels, margins[: pixels.ndim], mode="edge")


def paste_back(job: Job) -> np.ndarray:
    """Returns the final image: what was generated, with the init image's own pixels outside any mask."""
    if job.output_image is None:
        assert job.init_image is not None
        return job.init_image
    if job.mask_image is None or job.init_image is None:
        return job.output_image
    return np.where(job.mask_image[..., None], job.output_image, job.init_image)
