"""Recognises the scene in one of the demo model's images, so that tests can check it against the prompt."""

from typing import NamedTuple

import numpy as np
from PIL import Image

_COLOURS = {
    "red": (255, 0, 0),
    "green": (0, 190, 0),
    "blue": (0, 0, 255),
    "yellow": (255, 255, 0),
    "white": (255, 255, 255),
    "black": (0, 0, 0),
}
_MAX_COLOUR_DISTANCE = 100
# The least intersection over union with the ideal outline. A circle and the square around it overlap by 0.79.
_MIN_OVERLAP = 0.88


class Seen(NamedTuple):
    """The words for what an image shows. One that can't be recognised is None."""

    colour: str | None
    shape: str | None
    background: str | None


def see(image: Image.Image) -> Seen:
    """Returns the colour, the shape and the background colour that the image shows."""
    pixels = np.asarray(image).astype(float)
    background = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0)
    distance = np.linalg.norm(pixels - background, axis=2)
    if not 0.02 < (distance > 80).mean() < 0.5:
        return Seen(None, None, _name_colour(background))
    foreground = np.median(pixels[distance > 80], axis=0)
    figure = distance > np.linalg.norm(foreground - background) / 2
    return Seen(_name_colour(foreground), _name_shape(figure), _name_colour(background))


def _name_colour(rgb: np.ndarray) -> str | None:
    distance, name = min((np.linalg.norm(rgb - ideal), name) for name, ideal in _COLOURS.items())
    return name if distance < _MAX_COLOUR_DISTANCE else None


def _name_shape(figure: np.ndarray) -> str | None:
    """Returns the shape whose ideal outline, at the figure's area and centre, covers the figure best."""
    y, x = np.indices(figure.shape).astype(float)
    x, y, area = x - x[figure].mean(), y - y[figure].mean(), figure.sum()
    aspect = x[figure].std() / max(y[figure].std(), 1e-9) * 2 / np.sqrt(3)
    height = np.sqrt(2 * area / np.clip(aspect, 0.9, 1.3))
    below_tip = y + 2 * height / 3
    outlines = {
        "circle": np.hypot(x, y) <= np.sqrt(area / np.pi),
        "square": np.maximum(abs(x), abs(y)) <= np.sqrt(area) / 2,
        "triangle": (below_tip <= height) & (abs(x) <= below_tip * area / height**2),
    }
    overlap, name = max(((figure & ideal).sum() / (figure | ideal).sum(), name) for name, ideal in outlines.items())
    return name if overlap >= _MIN_OVERLAP else None
