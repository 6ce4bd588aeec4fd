"""Draws the images that the demo model is trained on, and gives the prompts for them."""

import itertools
import random
from typing import NamedTuple

from PIL import Image, ImageDraw

Rgb = tuple[int, int, int]

COLOURS: dict[str, Rgb] = {
    "red": (225, 35, 35),
    "green": (35, 175, 55),
    "blue": (35, 65, 225),
    "yellow": (245, 225, 35),
    "white": (245, 245, 245),
    "black": (15, 15, 15),
}
SHAPES = ("circle", "square", "triangle")
_SUPERSAMPLING = 4


class Scene(NamedTuple):
    """One coloured shape on a plain background."""

    colour: str
    shape: str
    background: str

    @property
    def prompt(self) -> str:
        return f"a {self.colour} {self.shape} on a {self.background} background"


class Jitter(NamedTuple):
    """How far a shape strays from the centre, and how large it is, as shares of the image's short side."""

    shift: float
    radii: tuple[float, float]


LOOSE = Jitter(0.08, (0.25, 0.34))
TIDY = Jitter(0.04, (0.29, 0.31))
SCENES = [Scene(*words) for words in itertools.product(COLOURS, SHAPES, COLOURS) if words[0] != words[2]]


def draw_shape(image: Image.Image, shape: str, colour: Rgb, centre: tuple[float, float], radius: float) -> None:
    """Paints one shape with smooth edges onto `image`."""
    mask = Image.new("L", (image.width * _SUPERSAMPLING, image.height * _SUPERSAMPLING))
    x, y, r = (value * _SUPERSAMPLING for value in (*centre, radius))
    pen = ImageDraw.Draw(mask)
    if shape == "circle":
        pen.ellipse((x - r, y - r, x + r, y + r), fill=255)
    elif shape == "square":
        pen.rectangle((x - 0.9 * r, y - 0.9 * r, x + 0.9 * r, y + 0.9 * r), fill=255)
    else:
        pen.polygon([(x, y - r), (x + 1.1 * r, y + r), (x - 1.1 * r, y + r)], fill=255)
    image.paste(colour, mask=mask.reduce(_SUPERSAMPLING))


def draw_scene(scene: Scene, size: tuple[int, int], rng: random.Random, jitter: Jitter = LOOSE) -> Image.Image:
    image = Image.new("RGB", size, COLOURS[scene.background])
    short_side = min(size)
    x, y = (side / 2 + short_side * rng.uniform(-jitter.shift, jitter.shift) for side in size)
    draw_shape(image, scene.shape, COLOURS[scene.colour], (x, y), short_side * rng.uniform(*jitter.radii))
    return image


def draw_clutter(size: tuple[int, int], rng: random.Random) -> Image.Image:
    """Draws shapes of any colour on a gradient, so that the VAE also learns to carry a rough photo."""

    def any_colour() -> Rgb:
        return rng.randrange(256), rng.randrange(256), rng.randrange(256)

    corners = Image.frombytes("RGB", (2, 2), bytes(channel for _ in range(4) for channel in any_colour()))
    image = corners.resize(size, Image.Resampling.BILINEAR)
    for _ in range(rng.randrange(4)):
        centre = rng.uniform(0, size[0]), rng.uniform(0, size[1])
        draw_shape(image, rng.choice(SHAPES), any_colour(), centre, min(size) * rng.uniform(0.15, 0.5))
    return image
