"""Between pictures and the VAE's tensors, and from pictures to files."""

import io
from typing import Any

import numpy as np
from PIL import Image

from ..request.sizes import Size, padded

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


def repeat_edges(pixels: np.ndarray) -> np.ndarray:
    height, width = pixels.shape[:2]
    padded_width, padded_height = padded((width, height))
    margins = [(0, padded_height - height), (0, padded_width - width), (0, 0)]
    return np.pad(pixels, margins[: pixels.ndim], mode="edge")


def to_vae_input(photo: np.ndarray) -> np.ndarray:
    return (repeat_edges(photo).transpose(2, 0, 1)[None].astype(np.float32) / 255) * 2 - 1


def from_vae_output(decoded: np.ndarray, size: Size) -> np.ndarray:
    cropped = decoded[0, :, : size[1], : size[0]].transpose(1, 2, 0)
    return np.rint((cropped * 0.5 + 0.5).clip(0, 1) * 255).astype(np.uint8)


def encode_file(pixels: np.ndarray, file_format: str) -> bytes:
    """Made from bare pixels, so none of the photo's metadata can follow."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, file_format, **_SAVE_OPTIONS[file_format])
    return file.getvalue()
