"""`ops query`: generates images on a running server, and saves them."""

import asyncio
import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm
from webencodings import Encoding

from ..client import AsyncClient, SdtritonError
from ..client.files.bulk_generation import BulkGenerator, ImageJson, expand_requests
from ..client.files.image_saver import ImageSaver
from ..client.files.prompts import PromptEntry, read_prompts
from .options import json_option, name_option, read_key, url_option
from .options.inputs import EXISTING_FILE, given_inputs, input_flags
from .options.output import bad_output_is_usage_error
from .options.workload import encoding_option, reject_two_prompt_sources
from .progress_bar import ProgressBar


@click.command()
@click.argument("prompt", required=False)
@click.option(
    "--prompts",
    type=EXISTING_FILE,
    help="A file with one prompt per line, or CSV, TSV or JSON Lines that names inputs.",
)
@encoding_option
@click.option("-o", "--output", metavar="PATH", help="A file, or a folder/. By default, named after prompt and seed.")
@click.option(
    "-n", "count", type=click.IntRange(1, 10_000), metavar="N", default=1, help="Images per prompt, with rising seeds."
)
@click.option("--no-metadata", is_flag=True, help="Save PNGs without their prompt and settings.")
@input_flags()
@click.option(
    "--concurrency", type=click.IntRange(1, 64), metavar="N", default=8, show_default=True, help="Requests in flight."
)
@click.option(
    "--retries",
    type=click.IntRange(0),
    metavar="N",
    default=200,
    show_default=True,
    help="How often to send a request again when the server is full.",
)
@url_option
@name_option
@json_option
@bad_output_is_usage_error()
def query(
    prompt: str | None,
    prompts: Path | None,
    encoding: Encoding | None,
    output: str | None,
    count: int,
    no_metadata: bool,
    concurrency: int,
    retries: int,
    url: str,
    name: str,
    as_json: bool,
    **flags: Any,
) -> None:
    """Generate images on a running server, and save them."""
    shared_inputs = given_inputs(flags)
    reject_two_prompt_sources(prompt, prompts)
    if prompt is None and not prompts and not shared_inputs.keys() & {"init_image", "control_image", "extra"}:
        raise click.UsageError("Give either a PROMPT or --prompts FILE, or --image if the pipeline has a prompt.")
    client = AsyncClient(url, name, retries=retries, api_key=read_key())
    entries = [PromptEntry(line=None, values={"prompt": prompt})]
    if prompts:
        entries = read_prompts(prompts, _warn, encoding)
    total = len(entries) * count
    saver = ImageSaver(output, total, numbered=prompts is not None, with_settings=not no_metadata)
    saver.set_output_format(shared_inputs)
    for entry in entries:
        saver.set_output_format(entry.values)

    with closing(ProgressBar(total)) as progress:

        def show_outcome(outcome: ImageJson) -> None:
            progress.end_job()
            _print_outcome(outcome, total, as_json)

        on_progress = progress.show_job if total == 1 else None
        generator = BulkGenerator(client, saver, prompts, show_outcome, _warn, on_progress)
        outcomes = asyncio.run(generator.run(expand_requests(entries, shared_inputs, count), concurrency))
    if as_json:
        click.echo(json.dumps(outcomes, indent=2))
    _raise_if_any_failed(outcomes)


def _print_outcome(outcome: ImageJson, total: int, as_json: bool) -> None:
    if "error" in outcome:
        # A single image's failure is shown as the command's own error instead.
        if total > 1:
            tqdm.write(f"Failed: {outcome['error']}", sys.stderr)
    elif not as_json:
        info = outcome["info"]
        tqdm.write(f"{outcome['file']}  ({info['width']}x{info['height']}, seed {info['seed']})")


def _raise_if_any_failed(outcomes: list[ImageJson]) -> None:
    errors = [outcome["error"] for outcome in outcomes if "error" in outcome]
    if not errors:
        return
    if len(outcomes) == 1:
        raise SdtritonError(errors[0])
    raise SdtritonError(f"{len(errors)} of {len(outcomes)} pictures failed, as listed above; the others are saved")


def _warn(warning: str) -> None:
    """Prints a warning without garbling the progress bar."""
    tqdm.write(f"Warning: {warning}", sys.stderr)
