import io

import numpy as np
from PIL import Image

# The contract's tolerance against diffusers, of 255.
TOLERANCE = 2


def difference(first, second):
    first, second = np.asarray(first).astype(int), np.asarray(second)
    assert first.shape == second.shape
    return np.abs(first - second).max()


def mean_difference(first, second):
    first, second = np.asarray(first).astype(int), np.asarray(second)
    assert first.shape == second.shape
    return np.abs(first - second).mean()


def psnr(first, second):
    error = np.square(np.asarray(first).astype(float) - np.asarray(second)).mean()
    return 10 * np.log10(255**2 / max(error, 1e-9))


def make_photo(width, height, seed=0):
    """Smooth, and unlike itself under any turn or flip."""
    spots = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(spots).resize((width, height), Image.Resampling.BICUBIC)


def make_mask(width, height):
    """White near the top left, with edges off the 8-pixel grid."""
    mask = Image.new("L", (width, height))
    mask.paste(255, (3, 5, width * 2 // 3 + 1, height // 2 + 3))
    return mask


def file_of(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()
