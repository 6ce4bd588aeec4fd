import gc
import json
import math
import shlex
from pathlib import Path

import click

from ..client.files.sizes import parse_size
from ..deployment.requirements import require_server_extra
from ..export.errors import ExportError, as_export_error
from ..export.settings import DEFAULT_MAX_BATCH, ExportSettings, ModelOverrides, SourceOptions
from ..export.target import Target, detect_target, find_targets
from ..pipeline.spec.manifest import TILE_STEP, Manifest
from .options import name_option, repository_option, target_option, tell
from .options.model import LARGEST_SIDE, model_options

_TARGETS = find_targets()
# In GB. Any more is surely meant as MB, or as bytes.
_MOST_GPU_MEMORY = 1000


def _offered(choices: str) -> click.Choice[str]:
    return click.Choice(sorted({choice for target in _TARGETS.values() for choice in getattr(target, choices)}))


def _defaults(choices: str) -> str:
    return "By default " + ", ".join(f"{getattr(target, choices)[0]} on {name}" for name, target in _TARGETS.items())


@click.command()
@model_options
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
    help="The pixel budget; either orientation fits. By default twice the native size each way (1.5 times past 512), "
    "or what fits.",
)
@click.option(
    "--max-batch",
    type=click.IntRange(1, 64),
    metavar="N",
    help=f"The most pictures in one UNet call. By default {DEFAULT_MAX_BATCH}, or what fits.",
)
@click.option(
    "--vae-tile",
    type=click.IntRange(TILE_STEP, LARGEST_SIDE),
    metavar="N",
    help="Run the VAE in tiles of N px on any larger picture, to save memory. By default, as the plan needs.",
)
@click.option(
    "--gpu-memory",
    type=click.FloatRange(0, min_open=True),
    metavar="GB",
    help="What the pipeline must fit in, with the repository's others. By default the card's free memory, "
    "or 24 with --defer-build.",
)
@click.option("--dry-run", is_flag=True, help="Read only the configs, and print the memory plan.")
@click.option("--json", "as_json", is_flag=True, help="With --dry-run: print the plan as JSON.")
def export(
    model: str,
    source_options: SourceOptions,
    overrides: ModelOverrides,
    target: str,
    engine: str | None,
    precision: str | None,
    defer_build: bool,
    name: str,
    repository: Path,
    max_size: tuple[int, int] | None,
    max_batch: int | None,
    vae_tile: int | None,
    gpu_memory: float | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Compile a model into a Triton model repository."""
    if max_size and max(max_size) > LARGEST_SIDE:
        raise click.BadParameter(f"a side may be at most {LARGEST_SIDE}", param_hint="--max-size")
    if vae_tile and vae_tile % TILE_STEP:
        raise click.BadParameter(f"{vae_tile} is not a multiple of {TILE_STEP}", param_hint="--vae-tile")
    if gpu_memory and not (math.isfinite(gpu_memory) and gpu_memory < _MOST_GPU_MEMORY):
        raise click.BadParameter(f"{gpu_memory:g} is no card's memory in GB, as 12 is", param_hint="--gpu-memory")
    if as_json and not dry_run:
        raise click.UsageError("--json is for --dry-run")
    require_server_extra()
    hardware = choose_target("cuda" if gpu_memory and target == "auto" else target)
    if gpu_memory and not hardware.on_gpu:
        raise click.UsageError(f"--gpu-memory is for --target cuda, not {hardware.name}")
    if defer_build and not hardware.has_build:
        raise click.UsageError(f"--defer-build is for --target cuda; {hardware.name} has no build to defer")
    precision = _choose("--precision", precision, hardware.precisions, hardware)
    _choose("--engine", engine, hardware.engines, hardware)
    engines = hardware.engines_for(precision)
    if engine and engine not in engines:
        raise click.BadParameter(f"on {hardware.name}, {precision} needs {engines[-1]}", param_hint="--engine")
    settings = ExportSettings(
        hardware,
        engine or engines[0],
        precision,
        max_size,
        max_batch,
        defer_build,
        vae_tile,
        overrides,
        gpu_bytes=math.ceil(gpu_memory * 1e9) if gpu_memory else None,
        is_engine_fixed=bool(engine),
    )
    if dry_run:
        print_plan(model, repository, name, settings, source_options, as_json)
        return
    export_model(model, repository, name, settings, source_options)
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


def print_plan(
    model: str, repository: Path, name: str, settings: ExportSettings, source_options: SourceOptions, as_json: bool
) -> None:
    from ..export.sources import open_outline

    source = open_outline(model, source_options, settings.overrides.prediction_type).source
    _prepare_libraries()

    from ..export.memory.planning import memory_plan_notes, plan_export
    from ..export.memory.report import describe_memory_plan, memory_plan_as_json

    with as_export_error(repository, f"plan for {source.label}", "check that it loads in diffusers"):
        plan = plan_export(source, repository, name, settings, is_dry_run=True)
        notes = memory_plan_notes(plan, repository, name)
    if as_json:
        click.echo(json.dumps(memory_plan_as_json(plan, notes), indent=2))
    else:
        click.echo("\n".join([*describe_memory_plan(plan), *notes, "It fits." if plan.fits else "It does not fit."]))


def export_model(
    model: str, repository: Path, name: str, settings: ExportSettings, source_options: SourceOptions | None = None
) -> None:
    # In this order, so that missing hardware is named before a download, and a wrong --model before torch's import.
    if not settings.defer_build:
        settings.target.require_builder(settings.engine, settings.precision)

    from ..export.sources import open_outline

    outline = open_outline(model, source_options, settings.overrides.prediction_type)
    source = outline.source if outline.needs_download else outline.with_weights()
    tell(f"Exporting {source.label} as {name}")
    if source.class_of("safety_checker") and "safety_checker" not in source.parts:
        tell("It has no safety checker, so pictures are not screened.")
    _prepare_libraries()

    from ..export.exporter import export_pipeline
    from ..export.memory.planning import memory_plan_notes, plan_export
    from ..export.memory.report import describe_memory_plan, explain_shortfall

    with as_export_error(repository, f"plan for {source.label}", "check that it loads in diffusers"):
        plan = plan_export(source, repository, name, settings)
        if plan.on_gpu and not plan.fits:
            raise ExportError(explain_shortfall(plan))
        tell("\n".join([*describe_memory_plan(plan), *memory_plan_notes(plan, repository, name)]))
    # Only now, so that nothing large is fetched for a pipeline that won't fit.
    if outline.needs_download:
        source = outline.with_weights()
    tell_fallbacks(export_pipeline(source, plan, repository, name, settings, tell))


def tell_fallbacks(manifest: Manifest) -> None:
    """Again at the end, where it will be seen."""
    for graph, record in manifest.graphs.items():
        if record.fallback_reason:
            tell(f"Note: PyTorch runs the {graph}. {record.fallback_reason}.")


def _prepare_libraries() -> None:
    # Tracing makes millions of objects, and with the usual threshold a fifth of the time goes to collecting.
    gc.set_threshold(100_000)

    from ..export.quiet import silence_libraries

    silence_libraries()
