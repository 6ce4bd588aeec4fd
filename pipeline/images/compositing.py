"""From what was drawn to the final picture."""

import numpy as np

from ..models.architecture import Size
from ..request.job import Job


def repeat_edges(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Below and to the right, up to that size."""
    margins = [(0, size[1] - pixels.shape[0]), (0, size[0] - pixels.shape[1]), (0, 0)]
    return np.pad(pixels, margins[: pixels.ndim], mode="edge")


def paste_back(job: Job) -> np.ndarray:
    """The final picture: what was drawn, with the photo's own pixels outside a mask."""
    if job.output_image is None:
        assert job.init_image is not None
        return job.init_image
    if job.mask_image is None or job.init_image is None:
        return job.output_image
    return np.where(job.mask_image[..., None], job.output_image, job.init_image)
