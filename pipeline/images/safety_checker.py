"""The host's side of the safety checker: the picture that it is shown, and what its scores mean."""

import numpy as np
from PIL import Image

from ..models.architecture import SafetyCheckerConfig

# Added to every score when the picture is near a concept that calls for special care.
_SPECIAL_CARE = 0.01


def to_checker_input(pixels: np.ndarray, config: SafetyCheckerConfig) -> np.ndarray:
    """The middle of the picture. Only that is resized, since all of a thin one would become huge."""
    picture, side = Image.fromarray(pixels), config.crop_side
    resized = [int(config.short_side * length / min(picture.size)) for length in picture.size]
    (left, right), (top, bottom) = (
        [((new - side) // 2 + offset) * old / new for offset in (0, side)]
        for old, new in zip(picture.size, resized, strict=True)
    )
    middle = np.asarray(picture.resize((side, side), Image.Resampling.BICUBIC, (left, top, right, bottom)))
    return ((middle / 255 - config.mean) / config.spread).transpose(2, 0, 1)[None].astype(np.float32)


def is_flagged(scores: np.ndarray, config: SafetyCheckerConfig) -> bool:
    """Each score is a likeness to a concept, less that concept's threshold."""
    special, concepts = np.split(scores.astype(float), [config.special_concepts])
    return bool(((concepts + _SPECIAL_CARE * (special.round(3) > 0).any()).round(3) > 0).any())
