"""Measures how close an image is to its full-quality reference."""

from statistics import fmean
from typing import NamedTuple

import numpy as np
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from ...client import Result

# Equal images would give infinity. This is the PSNR when one pixel in sixteen is off by one.
_MAX_PSNR = 60.0
_SSIM_WINDOW = 7


class Quality(NamedTuple):
    """An image's similarity to its reference, by two standard measures. Higher is closer."""

    psnr: float
    ssim: float

    def __str__(self) -> str:
        return f"PSNR {self.psnr:.1f} dB, SSIM {self.ssim:.3f}"


def compare(image: Image.Image, reference: Image.Image) -> Quality:
    """Measures the similarity of two RGB images of the same size."""
    if image.tobytes() == reference.tobytes():
        return Quality(_MAX_PSNR, 1.0)
    pixels, reference_pixels = _pad_to_window(image), _pad_to_window(reference)
    psnr = float(peak_signal_noise_ratio(reference_pixels, pixels))
    ssim = float(structural_similarity(reference_pixels, pixels, win_size=_SSIM_WINDOW, channel_axis=2))
    return Quality(min(_MAX_PSNR, psnr), ssim)


def compare_results(result: Result, reference: Result) -> Quality:
    """Compares what the model drew. The rest of a big photo is the same in both, and would flatter any settings."""
    drawn, reference_drawn = _drawn_part(result), _drawn_part(reference)
    # A hook may crop each image to its subject.
    return compare(drawn.resize(reference_drawn.size), reference_drawn)


def mean_quality(qualities: list[Quality]) -> Quality:
    return Quality(fmean(each.psnr for each in qualities), fmean(each.ssim for each in qualities))


def _drawn_part(result: Result) -> Image.Image:
    image, region = result.image.convert("RGB"), result.info["region"]
    # If the region isn't in the image, a hook has made that smaller.
    if region and region[2] <= image.width and region[3] <= image.height:
        return image.crop(region).resize(result.info["drawn_size"])
    return image


def _pad_to_window(image: Image.Image) -> np.ndarray:
    """Returns the pixels, padded if the image is smaller than SSIM's window."""
    extra_height = max(0, _SSIM_WINDOW - image.height)
    extra_width = max(0, _SSIM_WINDOW - image.width)
    return np.pad(np.asarray(image), [(0, extra_height), (0, extra_width), (0, 0)], mode="edge")
