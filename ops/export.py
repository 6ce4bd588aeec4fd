import gc
import shlex
from pathlib import Path

import click

from ..export.settings import DEFAULT_MAX_BATCH, Extras, Overrides, Settings
from ..export.target import Target, detect_target, find_targets
from ..pipeline.spec.manifest import TILE_STEP
from .model_flags import LARGEST_SIDE, source_options
from .options import name_option, parse_size, repository_option, target_option, tell
from .requirements import require_server_extra

_TARGETS = find_targets()


def _offered(choices: str) -> click.Choice[str]:
    return click.Choice(sorted({choice for target in _TARGETS.values() for choice in getattr(target, choices)}))


def _defaults(choices: str) -> str:
    return "By default " + ", ".join(f"{getattr(target, choices)[0]} on {name}" for name, target in _TARGETS.items())


@click.command()
@source_options
@target_option
@click.option("--engine", type=_offered("engines"), help=f"What runs the graphs. {_defaults('engines')}.")
@click.option("--precision", type=_offered("precisions"), help=f"{_defaults('precisions')}.")
@click.option(
    "--defer-build", is_flag=True, help="Stop after the ONNX files; `ops build` finishes on the GPU's machine."
)
@name_option
@repository_option
@click.option(
    "--max-size",
    type=parse_size,
    metavar="WxH",
    help="The pixel budget; either orientation fits. By default twice the native size each way (1.5 times past 512).",
)
@click.option(
    "--max-batch",
    type=click.IntRange(1, 64),
    metavar="N",
    default=DEFAULT_MAX_BATCH,
    show_default=True,
    help="The most pictures in one UNet call.",
)
@click.option(
    "--vae-tile",
    type=click.IntRange(TILE_STEP, LARGEST_SIDE),
    metavar="N",
    help="Run the VAE in tiles of N px on any larger picture, to save memory. By default, only when memory is short.",
)
def export(
    model: str,
    extras: Extras,
    overrides: Overrides,
    target: str,
    engine: str | None,
    precision: str | None,
    defer_build: bool,
    name: str,
    repository: Path,
    max_size: tuple[int, int] | None,
    max_batch: int,
    vae_tile: int | None,
) -> None:
    """Compile a model into a Triton model repository."""
    if max_size and max(max_size) > LARGEST_SIDE:
        raise click.BadParameter(f"a side may be at most {LARGEST_SIDE}", param_hint="--max-size")
    if vae_tile and vae_tile % TILE_STEP:
        raise click.BadParameter(f"{vae_tile} is not a multiple of {TILE_STEP}", param_hint="--vae-tile")
    require_server_extra()
    hardware = choose_target(target)
    if defer_build and not hardware.has_build:
        raise click.UsageError(f"--defer-build is for --target cuda; {hardware.name} has no build to defer")
    precision = _choose("--precision", precision, hardware.precisions, hardware)
    _choose("--engine", engine, hardware.engines, hardware)
    engines = hardware.engines_for(precision)
    if engine and engine not in engines:
        raise click.BadParameter(f"on {hardware.name}, {precision} needs {engines[-1]}", param_hint="--engine")
    settings = Settings(
        hardware, engine or engines[0], precision, max_size, max_batch, defer_build, vae_tile, overrides
    )
    export_model(model, repository, name, settings, extras)
    next_step = "On the GPU's machine, finish it with: ops build" if defer_build else "Serve it with: ops serve"
    click.echo(f"Exported {name} to {repository}. {next_step} --repository {shlex.quote(str(repository))}")


def choose_target(name: str) -> Target:
    if name != "auto":
        return _TARGETS[name]
    target, reason = detect_target()
    tell(f"Target: {target.name}, since {reason}.")
    return target


def _choose(flag: str, wanted: str | None, offered: tuple[str, ...], target: Target) -> str:
    if wanted and wanted not in offered:
        message = f"the target {target.name} offers {', '.join(offered)}, not {wanted}; pass another --target"
        raise click.BadParameter(message, param_hint=flag)
    return wanted or offered[0]


def export_model(model: str, repository: Path, name: str, settings: Settings, extras: Extras | None = None) -> None:
    # In this order, so that missing hardware is named before a download, and a wrong --model before torch's import.
    if not settings.defer_build:
        settings.target.require_builder(settings.engine, settings.precision)

    from ..export.sources import open_source

    source = open_source(model, extras)
    tell(f"Exporting {source.label} as {name}")
    if source.class_of("safety_checker") and "safety_checker" not in source.parts:
        tell("It has no safety checker, so pictures are not screened.")

    # Tracing makes millions of objects, and with the usual threshold a fifth of the time goes to collecting.
    gc.set_threshold(100_000)

    from ..export.quiet import quieten_libraries

    quieten_libraries()

    from ..export.pipeline import export_pipeline

    export_pipeline(source, repository, name, settings, tell)
