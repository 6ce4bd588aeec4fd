"""Fitting photos and masks to a picture's size, and from pictures to files."""

import io
from typing import Any

import numpy as np
from PIL import Image

from ..models.architecture import Size
from ..request.job import Job

_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "png": {"compress_level": 3},
    "jpeg": {"quality": 95, "subsampling": 0},
    "webp": {"quality": 95},
}


def fit_photo(photo: Image.Image, size: Size) -> np.ndarray:
    return np.asarray(photo.resize(size, Image.Resampling.LANCZOS))


def fit_mask(mask: Image.Image, size: Size) -> np.ndarray:
    """True where the picture is repainted."""
    return np.asarray(mask.convert("L").resize(size, Image.Resampling.LANCZOS)) >= 128


def repeat_edges(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Below and to the right, up to that size."""
    margins = [(0, size[1] - pixels.shape[0]), (0, size[0] - pixels.shape[1]), (0, 0)]
    return np.pad(pixels, margins[: pixels.ndim], mode="edge")


def paste_back(job: Job) -> np.ndarray:
    """The final picture: what was drawn, with the photo's own pixels outside a mask."""
    if job.pixels is None:
        assert job.photo is not None
        return job.photo
    if job.mask is None or job.photo is None:
        return job.pixels
    return np.where(job.mask[..., None], job.pixels, job.photo)


def encode_file(pixels: np.ndarray, file_format: str) -> bytes:
    """Made from bare pixels, so none of the photo's metadata can follow."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, file_format, **_SAVE_OPTIONS[file_format])
    return file.getvalue()
