"""Runs TorchServe, BentoML and sdtriton on the same weights and traffic, and prints each figure beside its goal."""

import platform
import shutil
import signal
import subprocess
from pathlib import Path

import click

from sdtriton.export.demo import MODEL_FOLDER
from sdtriton.hardware.cgroups import usable_cores
from sdtriton.hardware.gpus import find_gpus

from .. import sd15
from ..exporting import export_command
from ..results import Results
from .comparison import Scale, compare
from .traffic import make_photos

_SCALES = {
    "demo": Scale(divisor=8, steps=30, seconds=10, goal=3),
    # 4 steps at a strength of 0.75 are 4 calls to the UNet, with SD 1.5's scheduler.
    "sd15": Scale(divisor=3, steps=4, pictures=10, goal=1.2),
}
_OWN_MODEL_ON_A_GPU = Scale(divisor=1, steps=30, pictures=40)


@click.command(help=__doc__)
@click.option("--model", "models", multiple=True, help="demo, sd15 or a diffusers folder. By default the first two.")
@click.option("--photos", type=click.Path(exists=True, file_okay=False, path_type=Path), help="Your own, at full size.")
@click.option("--divisor", type=click.FloatRange(1), help="What the photos' sides are divided by.")
@click.option("--steps", type=click.IntRange(2, 500), help="Of which three quarters are run.")
@click.option("--folder", type=click.Path(path_type=Path), default="build/peers", show_default=True)
@click.option("--fresh", is_flag=True, help="Measure everything again, and keep nothing from the last run.")
def main(
    models: tuple[str, ...], photos: Path | None, divisor: float | None, steps: int | None, folder: Path, fresh: bool
) -> None:
    if not shutil.which("java"):
        raise click.ClickException("TorchServe needs Java 17; on Debian, run `apt install default-jre-headless`")
    for model in set(models) - _SCALES.keys():
        if not Path(model, "model_index.json").is_file():
            raise click.BadParameter(f"{model} is not demo, sd15 or a diffusers folder", param_hint="--model")
    gpus = find_gpus().devices
    machine = f"{usable_cores()} cores, {platform.machine()}, {gpus[0].name if gpus else 'no GPU'}"
    reports = []
    for model in models or _SCALES:
        scale = (
            _OWN_MODEL_ON_A_GPU if gpus and model != "demo" else _SCALES.get(model, _SCALES["sd15"]._replace(goal=0))
        )
        scale = scale._replace(divisor=divisor or (1 if photos else scale.divisor), steps=steps or scale.steps)
        source = _find_model(model, folder.parent / "bench")
        own = folder / (model if model in _SCALES else f"own-{source.resolve().name}")
        own.mkdir(parents=True, exist_ok=True)
        subprocess.run(export_command(source, own / "models"), check=True)
        conditions = {"machine": machine, "model": str(source.resolve()), "photos": str(photos), **scale._asdict()}
        results = Results(own / "results.json", conditions, fresh)
        lines = compare(source, own, make_photos(photos, scale.divisor), scale, bool(gpus), results)
        reports.append(
            "\n".join([f"{model}: {machine}; sides divided by {scale.divisor:g}, {scale.steps} steps", *lines])
        )
    click.echo("\n" + "\n\n".join(reports))


def _find_model(model: str, folder_for_sd15: Path) -> Path:
    if model == "sd15":
        return sd15.ensure(folder_for_sd15)
    return MODEL_FOLDER if model == "demo" else Path(model)


if __name__ == "__main__":
    # So that the servers are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
