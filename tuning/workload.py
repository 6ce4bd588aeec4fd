"""The user's own prompts and photos, as the requests that `ops bench` and `ops tune` send."""

from pathlib import Path
from typing import TypeVar

import click
from webencodings import Encoding

from ..client.fields import Values
from ..client.files.photo_folder import list_photos
from ..client.files.prompts import encoding_option, read_prompts
from ..ops.options import tell
from ..ops.options.inputs import EXISTING_FILE, Command

T = TypeVar("T")

# perf_analyzer holds them all in memory, and writes each request's again into its export.
MAX_INPUTS = 200
_DEFAULT_PROMPT = "a red circle on a blue background"


def workload_options(command: Command) -> Command:
    folder = click.Path(exists=True, file_okay=False, path_type=Path)
    command = click.option("--photos", type=folder, help="A folder of photos, for image-to-image.")(command)
    command = encoding_option(command)
    command = click.option("--prompts", type=EXISTING_FILE, help="A file of prompts, as for `ops query`.")(command)
    return click.argument("prompt", required=False)(command)


def gather_inputs(
    prompt: str | None, prompts: Path | None, encoding: Encoding | None, photos: Path | None, flags: Values
) -> list[Values]:
    """Prompts and photos are paired in turn, and the shorter list starts again."""
    if prompt is not None and prompts:
        raise click.UsageError("Give either a PROMPT or --prompts FILE.")
    texts = [{"prompt": _DEFAULT_PROMPT if prompt is None else prompt}]
    if prompts:
        entries = read_prompts(prompts, lambda warning: tell(f"Warning: {warning}"), encoding)
        texts = [entry.values for entry in entries]
    pictures = [{"init_image": photo} for photo in list_photos(photos)] if photos else [{}]
    if max(len(texts), len(pictures)) > MAX_INPUTS:
        tell(f"Using {MAX_INPUTS} of the inputs, evenly spread")
    texts, pictures = spread(texts, MAX_INPUTS), spread(pictures, MAX_INPUTS)
    rows = range(max(len(texts), len(pictures)))
    inputs = [{**flags, **pictures[row % len(pictures)], **texts[row % len(texts)]} for row in rows]
    # Each is sent many times at once, and perf_analyzer's export can't carry raw bytes.
    return [{**values, "job_id": None, "output_encoding": None} for values in inputs]


def spread(items: list[T], most: int) -> list[T]:
    """The middle one of each of so many equal parts."""
    count = min(len(items), most)
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]
