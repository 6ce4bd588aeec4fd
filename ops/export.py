import shlex
from pathlib import Path

import click

from .options import name_option, parse_size, repository_option, require_server_extra, tell

DEFAULT_MODEL = "stable-diffusion-v1-5/stable-diffusion-v1-5"
DEFAULT_MAX_BATCH = 4
_LARGEST_SIDE = 4096


@click.command()
@click.option(
    "--model",
    metavar="M",
    default=DEFAULT_MODEL,
    show_default=True,
    help="A Hugging Face id, a diffusers folder or `demo`.",
)
@click.option("--target", type=click.Choice(["auto", "cpu"]), default="auto", show_default=True, help="The hardware.")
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
def export(
    model: str, target: str, name: str, repository: Path, max_size: tuple[int, int] | None, max_batch: int
) -> None:
    """Compile a model into a Triton model repository."""
    if max_size and max(max_size) > _LARGEST_SIDE:
        raise click.BadParameter(f"a side may be at most {_LARGEST_SIDE}", param_hint="--max-size")
    if target == "auto":
        tell("Target: cpu, the only one that this version builds.")
    export_model(model, repository, name, max_size, max_batch)
    click.echo(f"Exported {name} to {repository}. Serve it with: ops serve --repository {shlex.quote(str(repository))}")


def export_model(
    model: str,
    repository: Path,
    name: str,
    max_size: tuple[int, int] | None = None,
    max_batch: int = DEFAULT_MAX_BATCH,
) -> None:
    require_server_extra()
    # Imported in turn, so that a wrong --model is named before torch's slow import.
    from ..export.source import open_source

    source = open_source(model)
    tell(f"Exporting {source.label} as {name}")
    if source.class_of("safety_checker"):
        tell("Warning: the model's safety checker is not exported, so pictures are not screened.")

    from ..export.quiet import quieten_libraries

    quieten_libraries()

    from ..export.pipeline import export_pipeline

    export_pipeline(source, repository, name, max_size, max_batch, tell)
