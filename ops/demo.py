import io
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
from PIL import Image, ImageDraw

from ..client import Client
from ..client.fields import Values
from ..client.files.output_files import check_writable, format_of, write_beside, write_over
from ..deployment.requirements import require_server_extra
from ..export.demo.scenes import Scene
from ..export.orchestration import export_model
from ..export.settings import ExportSettings
from ..export.targets import cpu
from .options import tell

_SIDE = 128
_MARGIN = 12
_CAPTION_HEIGHT = 32
_COLUMNS = 5


@click.command()
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The sheet's file. By default demo.png, or a name like it if that exists.",
)
def demo(output: Path | None) -> None:
    """Export the built-in model, serve it, and save a sheet of its pictures."""
    path = output or Path("demo.png")
    file_format = format_of(path)
    check_writable(path)
    require_server_extra()
    from ..runtime.numpy_check import require_numpy_1
    from ..supervisor.triton_server import TritonServer

    require_numpy_1()
    with tempfile.TemporaryDirectory(prefix="sdtriton-demo-") as repository:
        export_model("demo", Path(repository), "sd", ExportSettings(cpu.TARGET, "onnxruntime", "fp32"), tell)
        tell("Starting Triton")
        with TritonServer(Path(repository), log=tell) as server, Client(server.url("grpc"), timeout=300) as client:
            start = time.monotonic()
            pictures = _draw_pictures(client)
            tell(f"Drew {len(pictures) - 1} pictures in {time.monotonic() - start:.1f} s")
    sheet = io.BytesIO()
    _lay_out(pictures).save(sheet, file_format)
    click.echo(f"Saved {(write_over if output else write_beside)(path, sheet.getvalue())}")


def _draw_pictures(client: Client) -> list[tuple[str, Image.Image]]:
    def draw(scene: Scene, task: str, settings: Values) -> tuple[str, Image.Image]:
        caption = f"{scene.colour} {scene.shape} on {scene.background}\n{task}"
        return caption, client.generate(scene.prompt, seed=1, **settings).image

    def from_text(scene: Scene, width: int, height: int) -> tuple[str, Image.Image]:
        return draw(scene, f"text-to-image, {width}x{height}", {"width": width, "height": height})

    orders = [
        (Scene("red", "circle", "blue"), 128, 128),
        (Scene("yellow", "triangle", "black"), 128, 128),
        (Scene("white", "square", "green"), 128, 128),
        (Scene("blue", "triangle", "yellow"), 128, 90),
        (Scene("black", "circle", "red"), 64, 64),
        (Scene("green", "square", "white"), 96, 128),
        (Scene("yellow", "circle", "blue"), 128, 128),
    ]
    with ThreadPoolExecutor(len(orders)) as pool:
        pictures = list(pool.map(lambda order: from_text(*order), orders))
    photo = {"init_image": pictures[-1][1], "width": _SIDE, "height": _SIDE}
    mask = Image.new("L", (_SIDE, _SIDE))
    mask.paste(255, (0, 0, _SIDE, _SIDE // 2))
    return [
        *pictures,
        draw(Scene("white", "square", "blue"), "image-to-image from it", photo),
        ("a mask\nwhite is repainted", mask),
        draw(Scene("red", "circle", "blue"), "the yellow one, inpainted", {**photo, "mask_image": mask}),
    ]


def _lay_out(pictures: list[tuple[str, Image.Image]]) -> Image.Image:
    cell_width, cell_height = _SIDE + _MARGIN, _SIDE + _CAPTION_HEIGHT + _MARGIN
    rows = -(-len(pictures) // _COLUMNS)
    sheet = Image.new("RGB", (_COLUMNS * cell_width + _MARGIN, rows * cell_height + _MARGIN), (222, 222, 222))
    for index, (caption, picture) in enumerate(pictures):
        left, top = _MARGIN + index % _COLUMNS * cell_width, _MARGIN + index // _COLUMNS * cell_height
        sheet.paste(picture, (left + (_SIDE - picture.width) // 2, top + (_SIDE - picture.height) // 2))
        ImageDraw.Draw(sheet).multiline_text((left, top + _SIDE + 4), caption, fill="black", font_size=11, spacing=2)
    return sheet
