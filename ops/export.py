"""`ops export`: checks its flags, and hands them to export/orchestration.py."""

import json
import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..client.files.sizes import parse_size
from ..deployment.requirements import require_server_extra
from ..export.orchestration import export_model, plan_dry_run
from ..export.settings import (
    DEFAULT_HOOK_PROCESSES,
    DEFAULT_HOOK_TIMEOUT,
    DEFAULT_MAX_BATCH,
    ExportSettings,
    HooksFile,
    ModelOverrides,
    SourceOptions,
)
from ..export.target import AUTO, Target, choose_target, find_targets
from ..pipeline.engines import TORCH
from ..pipeline.loras.layout import MAX_RANK
from ..pipeline.spec.manifest import TILE_STEP
from .options import name_option, parse_seconds, print_progress, repository_option, target_option
from .options.inputs import EXISTING_FILE
from .options.model import LARGEST_SIDE, model_options

if TYPE_CHECKING:
    from ..export.memory.memory_plan import MemoryPlan

_TARGETS = find_targets()
# The largest --gpu-memory, in GB. A larger number is surely meant as MB, or as bytes.
_MOST_GPU_MEMORY = 1000


def _choices_of_all_targets(attribute: str) -> click.Choice[str]:
    """Returns the `engines` or the `precisions` that any target supports."""
    return click.Choice(sorted({choice for target in _TARGETS.values() for choice in getattr(target, attribute)}))


def _describe_defaults(attribute: str) -> str:
    """Returns the help text that names each target's default among its `engines` or `precisions`."""
    return "By default " + ", ".join(f"{getattr(target, attribute)[0]} on {name}" for name, target in _TARGETS.items())


@click.command()
@model_options
@target_option
@click.option(
    "--engine", type=_choices_of_all_targets("engines"), help=f"What runs the graphs. {_describe_defaults('engines')}."
)
@click.option("--precision", type=_choices_of_all_targets("precisions"), help=f"{_describe_defaults('precisions')}.")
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
    help=f"The most pictures in one call to the UNet or transformer. By default {DEFAULT_MAX_BATCH}, or what fits.",
)
@click.option(
    "--vae-tile",
    type=click.IntRange(TILE_STEP, LARGEST_SIDE),
    metavar="N",
    help="Run the VAE in tiles of N px on any larger picture, to save memory. By default, as the plan needs.",
)
@click.option(
    "--lora-rank",
    type=click.IntRange(0, MAX_RANK),
    default=0,
    metavar="N",
    help="Take LoRAs per request, whose ranks add up to at most N. `ops lora add` adds them.",
)
@click.option(
    "--gpu-memory",
    type=click.FloatRange(0, min_open=True),
    metavar="GB",
    help="What the pipeline must fit in, with the repository's others. By default the card's free memory, "
    "or 24 with --defer-build.",
)
@click.option(
    "--hooks",
    type=EXISTING_FILE,
    metavar="FILE.py",
    help="Your own code, with `before(request)`, `after(request, result)` or both. It is copied into the pipeline.",
)
@click.option(
    "--hook-timeout",
    type=parse_seconds,
    metavar="SECONDS",
    help=f"The time limit of one call to a hook. By default {DEFAULT_HOOK_TIMEOUT}.",
)
@click.option(
    "--hook-processes",
    type=click.IntRange(1, 64),
    metavar="N",
    help=f"The most calls to each hook at once, each in a process of its own. By default {DEFAULT_HOOK_PROCESSES}.",
)
@click.option(
    "--keep-versions",
    type=click.IntRange(1, 100),
    metavar="N",
    help="How many exports of this pipeline to keep for `ops deploy rollback`, counting this one. By default 2, "
    "or what it was last given.",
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
    lora_rank: int,
    gpu_memory: float | None,
    hooks: Path | None,
    hook_timeout: float | None,
    hook_processes: int | None,
    keep_versions: int | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Compile a model into a Triton model repository."""
    _check_limits(max_size, vae_tile, gpu_memory)
    if as_json and not dry_run:
        raise click.UsageError("--json is for --dry-run")
    require_server_extra()
    if gpu_memory and target == AUTO:
        target = "cuda"
    hardware = choose_target(target, print_progress)
    if gpu_memory and not hardware.on_gpu:
        raise click.UsageError(f"--gpu-memory is for --target cuda, not {hardware.name}")
    if defer_build and not hardware.has_build:
        raise click.UsageError(f"--defer-build is for --target cuda; {hardware.name} has no build to defer")
    precision = precision or hardware.precisions[0]
    _check_supported("--precision", precision, hardware.precisions, hardware)
    settings = ExportSettings(
        target=hardware,
        engine=_choose_engine(engine, precision, hardware),
        precision=precision,
        max_size=max_size,
        max_batch=max_batch,
        defer_build=defer_build,
        vae_tile=vae_tile,
        lora_rank=lora_rank,
        overrides=overrides,
        gpu_bytes=math.ceil(gpu_memory * 1e9) if gpu_memory else None,
        is_engine_fixed=bool(engine),
        hooks=_read_hooks(hooks, hook_timeout, hook_processes),
        versions_kept=keep_versions,
    )
    if dry_run:
        _print_memory_plan(*plan_dry_run(model, repository, name, settings, source_options), as_json)
        return
    export_model(model, repository, name, settings, print_progress, source_options)
    next_step = "Serve it with: ops serve"
    if defer_build:
        next_step = "On the GPU's machine, finish it with: ops build"
    click.echo(f"Exported {name} to {repository}. {next_step} --repository {shlex.quote(str(repository))}")


def _check_limits(max_size: tuple[int, int] | None, vae_tile: int | None, gpu_memory: float | None) -> None:
    if max_size and max(max_size) > LARGEST_SIDE:
        raise click.BadParameter(f"a side may be at most {LARGEST_SIDE}", param_hint="--max-size")
    if vae_tile and vae_tile % TILE_STEP:
        raise click.BadParameter(f"{vae_tile} is not a multiple of {TILE_STEP}", param_hint="--vae-tile")
    if gpu_memory and not (math.isfinite(gpu_memory) and gpu_memory < _MOST_GPU_MEMORY):
        raise click.BadParameter(f"{gpu_memory:g} is no card's memory in GB, as 12 is", param_hint="--gpu-memory")


def _read_hooks(path: Path | None, timeout: float | None, processes: int | None) -> HooksFile | None:
    from ..export.models.hooks import read_hooks_file

    if path:
        return read_hooks_file(path, timeout or DEFAULT_HOOK_TIMEOUT, processes or DEFAULT_HOOK_PROCESSES)
    if timeout or processes:
        raise click.UsageError("--hook-timeout and --hook-processes are for --hooks")
    return None


def _choose_engine(requested: str | None, precision: str, target: Target) -> str:
    """Returns the requested engine if the target can run it in this precision, or the default if none was requested."""
    engines = target.engines_for(precision)
    if not requested:
        return engines[0]
    _check_supported("--engine", requested, target.engines, target)
    # PyTorch runs a transformer in any precision. Whether the model is one is not known yet.
    if requested not in (*engines, TORCH):
        raise click.BadParameter(f"on {target.name}, {precision} needs {engines[-1]}", param_hint="--engine")
    return requested


def _check_supported(flag: str, value: str, supported: tuple[str, ...], target: Target) -> None:
    if value not in supported:
        message = f"the target {target.name} offers {', '.join(supported)}, not {value}; pass another --target"
        raise click.BadParameter(message, param_hint=flag)


def _print_memory_plan(memory_plan: "MemoryPlan", notes: list[str], as_json: bool) -> None:
    from ..export.memory.summary import describe_memory_plan, memory_plan_as_json

    if as_json:
        click.echo(json.dumps(memory_plan_as_json(memory_plan, notes), indent=2))
    else:
        verdict = "It fits." if memory_plan.fits else "It does not fit."
        click.echo("\n".join([*describe_memory_plan(memory_plan), *notes, verdict]))
