"""`ops lora`: adds, lists and removes the LoRAs that a pipeline's requests can name."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import click

from ..client.errors import InvalidRequestError, SdtritonError
from ..client.loras import NAME_PATTERN, NAME_RULE
from ..deployment.requirements import require_server_extra
from ..model_repository.data_folder import make_data_folder
from ..pipeline.loras.layout import LoraLayout
from ..pipeline.models.architecture import Architecture
from .options import find_pipelines, json_option, name_option, repository_option

if TYPE_CHECKING:
    from ..pipeline.loras.files import LoraFolder


class LoraJson(TypedDict):
    """One entry of `ops lora list --json`. Users' programs read these keys."""

    name: str
    # These two are None if its file is damaged.
    rank: int | None
    source: str | None
    bytes: int
    # Why requests can't use it, if they can't.
    problem: str | None


def parse_lora_name(text: str) -> str:
    if not NAME_PATTERN.fullmatch(text):
        raise ValueError(f"{text!r} is not a LoRA's name; use {NAME_RULE}")
    return text


@click.command()
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option("--as", "lora", type=parse_lora_name, metavar="NAME", required=True, help="What requests will call it.")
@repository_option
@name_option
@click.option("--replace", is_flag=True, help="Replace the LoRA that has this name already.")
@click.option("--allow-pickle", is_flag=True, help="Read a .pt or .bin file too. Only its tensors are read.")
def add(file: Path, lora: str, repository: Path, name: str, replace: bool, allow_pickle: bool) -> None:
    """Add a LoRA: its file, or the folder that its trainer wrote. A running server takes it at once."""
    folder, architecture = _open_folder(repository, name)
    if not (layout := architecture.loras):
        raise SdtritonError(f"{name} takes no LoRAs per request; export it again with --lora-rank, such as 32")
    if lora in folder.names() and not replace:
        raise SdtritonError(f"{name} has a LoRA called {lora} already; pass another --as, or --replace")

    from ..export.sources.adapters.request_loras import read_factors

    factors = read_factors(file, architecture, name, allow_pickle)
    rank = max(len(each.down) for each in factors.values())
    if rank > layout.max_rank:
        raise SdtritonError(
            f"{file.name} has the rank {rank}, and {name} takes at most {layout.max_rank}; "
            f"export it again with --lora-rank {rank}, or fuse the file with `ops export --lora`"
        )
    make_data_folder(repository)
    folder.write(lora, factors, source=file.resolve().name)
    click.echo(
        f"Added {lora} to {name}, with rank {rank} on {len(factors)} layers. Use it with: ops query --loras {lora}"
    )


@click.command("list")
@repository_option
@name_option
@json_option
def list_loras(repository: Path, name: str, as_json: bool) -> None:
    """List a pipeline's LoRAs."""
    folder, architecture = _open_folder(repository, name)
    layout = architecture.loras
    entries = [_describe(lora, folder, layout) for lora in folder.names()]
    if as_json:
        click.echo(json.dumps(entries, indent=2))
        return
    if not entries:
        click.echo(f"{name} has no LoRAs. Add one with: ops lora add FILE --as NAME", err=True)
    width = max((len(entry["name"]) for entry in entries), default=0)
    for entry in entries:
        facts = f"rank {entry['rank']}, {entry['bytes'] / 1e6:.1f} MB, from {entry['source']!r}"
        if entry["problem"]:
            facts = f"can't be used: {entry['problem']}"
        click.echo(f"{entry['name']:{width}}  {facts}")


@click.command()
@click.argument("lora", type=parse_lora_name, metavar="NAME")
@repository_option
@name_option
def remove(lora: str, repository: Path, name: str) -> None:
    """Remove a LoRA. Requests that the worker has taken still finish with it."""
    folder, _ = _open_folder(repository, name)
    if lora not in folder.names():
        raise SdtritonError(f"{name} has no LoRA called {lora}; `ops lora list` shows those that it has")
    folder.file_of(lora).unlink()
    click.echo(f"Removed {lora} from {name}")


@click.group(commands=[add, list_loras, remove])
def lora() -> None:
    """Manage the LoRAs that requests can name, for a pipeline exported with --lora-rank."""


def _open_folder(repository: Path, name: str) -> tuple["LoraFolder", Architecture]:
    require_server_extra()

    from ..pipeline.loras.files import LoraFolder

    (manifest,) = find_pipelines(repository, name)
    return LoraFolder(repository, name), manifest.architecture


def _describe(lora: str, folder: "LoraFolder", layout: LoraLayout | None) -> LoraJson:
    from ..pipeline.loras.files import StoredLora

    path = folder.file_of(lora)
    entry = LoraJson(name=lora, rank=None, source=None, bytes=path.stat().st_size, problem=None)
    try:
        stored = StoredLora(path)
        entry["rank"], entry["source"] = stored.rank, stored.source
        folder.open_selected({lora: 1}, layout)
    except InvalidRequestError as error:
        entry["problem"] = str(error)
    return entry
