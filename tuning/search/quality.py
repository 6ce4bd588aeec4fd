"""How close pictures are to the full-quality ones."""

from statistics import fmean
from typing import NamedTuple

import numpy as np
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

# Equal pictures would give infinity. One pixel in sixteen that is off by one gives this.
_MOST_PSNR = 60.0
_SSIM_WINDOW = 7


class Quality(NamedTuple):
    psnr: float
    ssim: float

    def __str__(self) -> str:
        return f"PSNR {self.psnr:.1f} dB, SSIM {self.ssim:.3f}"


def compare(picture: Image.Image, reference: Image.Image) -> Quality:
    if picture.tobytes() == reference.tobytes():
        return Quality(_MOST_PSNR, 1.0)
    margins = [(0, max(0, _SSIM_WINDOW - side)) for side in (picture.height, picture.width, _SSIM_WINDOW)]
    pair = [np.pad(np.asarray(each), margins, mode="edge") for each in (reference, picture)]
    psnr = min(_MOST_PSNR, float(peak_signal_noise_ratio(*pair)))
    return Quality(psnr, float(structural_similarity(*pair, win_size=_SSIM_WINDOW, channel_axis=2)))


def mean_quality(qualities: list[Quality]) -> Quality:
    return Quality(*map(fmean, zip(*qualities, strict=True)))
