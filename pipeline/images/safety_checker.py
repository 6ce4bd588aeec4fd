"""The host's part of the safety checker: preprocessing the image, and reading the scores."""

import numpy as np
from PIL import Image

from ..models.architecture import SafetyCheckerConfig

# Added to every score when the image is near a concept that calls for special care.
_SPECIAL_CARE = 0.01


def to_checker_input(pixels: np.ndarray, config: SafetyCheckerConfig) -> np.ndarray:
    """Crops and normalises the image's centre. Only that is resized, since all of a thin image would become huge."""
    image, side = Image.fromarray(pixels), config.crop_side
    resized = [int(config.short_side * length / min(image.size)) for length in image.size]
    (left, right), (top, bottom) = (
        [((new - side) // 2 + offset) * old / new for offset in (0, side)]
        for old, new in zip(image.size, resized, strict=True)
    )
    middle = np.asarray(image.resize((side, side), Image.Resampling.BICUBIC, (left, top, right, bottom)))
    return ((middle / 255 - config.mean) / config.std).transpose(2, 0, 1)[None].astype(np.float32)


def is_flagged(scores: np.ndarray, config: SafetyCheckerConfig) -> bool:
    """Whether the image is unsafe. Each score is its similarity to a concept, less that concept's threshold."""
    special, concepts = np.split(scores.astype(float), [config.special_concepts])
    return bool(((concepts + _SPECIAL_CARE * (special.round(3) > 0).any()).round(3) > 0).any())
