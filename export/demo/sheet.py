"""Generates the example images of `ops demo` on a running server, and lays them out on one captioned sheet."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from PIL import Image, ImageDraw

from ...client import Client
from ...client.fields import Values
from .scenes import Scene

_SIDE = 128
_MARGIN = 12
_CAPTION_HEIGHT = 32
_COLUMNS = 5
# Each has a scene, a width and a height. The last image is also the init image of the other tasks.
_TEXT_TO_IMAGE = [
    (Scene("red", "circle", "blue"), 128, 128),
    (Scene("yellow", "triangle", "black"), 128, 128),
    (Scene("white", "square", "green"), 128, 128),
    (Scene("blue", "triangle", "yellow"), 128, 90),
    (Scene("black", "circle", "red"), 64, 64),
    (Scene("green", "square", "white"), 96, 128),
    (Scene("yellow", "circle", "blue"), 128, 128),
]


class Example(NamedTuple):
    """One cell of the sheet."""

    caption: str
    image: Image.Image


def generate_examples(client: Client) -> list[Example]:
    """Returns examples of text-to-image, image-to-image and inpainting, along with the inpainting's mask."""
    # These are sent at once, so that the server batches them.
    with ThreadPoolExecutor(len(_TEXT_TO_IMAGE)) as pool:
        futures = [
            pool.submit(
                _generate, client, scene, f"text-to-image, {width}x{height}", {"width": width, "height": height}
            )
            for scene, width, height in _TEXT_TO_IMAGE
        ]
    from_text = [future.result() for future in futures]
    image_to_image = {"init_image": from_text[-1].image, "width": _SIDE, "height": _SIDE}
    mask_image = Image.new("L", (_SIDE, _SIDE))
    mask_image.paste(255, (0, 0, _SIDE, _SIDE // 2))
    inpainting = {**image_to_image, "mask_image": mask_image}
    return [
        *from_text,
        _generate(client, Scene("white", "square", "blue"), "image-to-image from it", image_to_image),
        Example("a mask\nwhite is repainted", mask_image),
        _generate(client, Scene("red", "circle", "blue"), "the yellow one, inpainted", inpainting),
    ]


def lay_out_sheet(examples: list[Example]) -> Image.Image:
    """Arranges the examples in a grid, with each one's caption under it."""
    cell_width = _SIDE + _MARGIN
    cell_height = _SIDE + _CAPTION_HEIGHT + _MARGIN
    rows = math.ceil(len(examples) / _COLUMNS)
    sheet = Image.new("RGB", (_COLUMNS * cell_width + _MARGIN, rows * cell_height + _MARGIN), (222, 222, 222))
    for index, (caption, image) in enumerate(examples):
        row, column = divmod(index, _COLUMNS)
        left, top = _MARGIN + column * cell_width, _MARGIN + row * cell_height
        sheet.paste(image, (left + (_SIDE - image.width) // 2, top + (_SIDE - image.height) // 2))
        ImageDraw.Draw(sheet).multiline_text((left, top + _SIDE + 4), caption, fill="black", font_size=11, spacing=2)
    return sheet


def _generate(client: Client, scene: Scene, task: str, values: Values) -> Example:
    caption = f"{scene.colour} {scene.shape} on {scene.background}\n{task}"
    return Example(caption, client.generate(scene.prompt, seed=1, **values).image)
