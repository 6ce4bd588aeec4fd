"""`ops query`: generates images on a running server, and saves them."""

import asyncio
import json
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm
from webencodings import Encoding

from ..client import AsyncClient, SdtritonError
from ..client.fields import Values
from ..client.files.bulk_generation import BulkGenerator, ImageJson
from ..client.files.image_requests import entries_for_photos, expand_requests
from ..client.files.image_saver import ImageSaver, require_distinct_filenames
from ..client.files.prompts import PromptEntry, read_prompts
from ..client.files.resuming import SavedImages
from .options import json_option, name_option, print_progress, read_key, url_option
from .options.inputs import EXISTING_FILE, EXISTING_FOLDER, given_inputs, input_flags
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
@click.option("--photos", type=EXISTING_FOLDER, help="A folder of photos. Each gives a picture that is named after it.")
@click.option("-o", "--output", metavar="PATH", help="A file, or a folder/. By default, named after prompt and seed.")
@click.option(
    "-n", "count", type=click.IntRange(1, 10_000), metavar="N", default=1, help="Images per prompt, with rising seeds."
)
@click.option("--resume", is_flag=True, help="Make only the pictures that are not in the output yet.")
@click.option("--no-metadata", is_flag=True, help="Save PNGs without their prompt and settings.")
@input_flags(without=["previews"])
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
    photos: Path | None,
    output: str | None,
    count: int,
    resume: bool,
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
    client = AsyncClient(url, name, retries=retries, api_key=read_key())
    entries = _read_entries(prompt, prompts, encoding, photos, shared_inputs)
    total = len(entries) * count
    saver = ImageSaver(output, total, numbered=prompts is not None, with_settings=not no_metadata)
    if photos and saver.folder.samefile(photos):
        raise click.UsageError("The pictures are named after the photos, so give -o another folder than --photos.")
    saver.set_output_format(shared_inputs)
    for entry in entries:
        saver.set_output_format(entry.values, entry.filename)

    # The requests are made afresh for each use, since there may be millions.
    all_requests = partial(expand_requests, entries, shared_inputs, count, prompts)
    if any(entry.filename for entry in entries):
        require_distinct_filenames(all_requests())
    saved_before = set()
    if resume:
        saved = SavedImages(saver)
        saved_before = {request.number for request in all_requests() if saved.has(request)}
        print_progress(f"{len(saved_before)} of {total} pictures are there already")
    missing = (request for request in all_requests() if request.number not in saved_before)

    with closing(ProgressBar(total, len(saved_before))) as progress:

        def show_outcome(outcome: ImageJson) -> None:
            progress.end_job()
            _print_outcome(outcome, total, as_json)

        generator = BulkGenerator(
            client, saver, total > 1, show_outcome, _warn, progress.show_job if total == 1 else None
        )
        try:
            if len(saved_before) < total:
                asyncio.run(generator.run(missing, concurrency))
        except (KeyboardInterrupt, SdtritonError, OSError) as error:
            progress.close()
            if total > 1 and (generator.outcomes or isinstance(error, KeyboardInterrupt)):
                _report_unfinished(generator.outcomes, len(saved_before), total, as_json)
            raise
    if as_json:
        click.echo(json.dumps(generator.outcomes, indent=2))
    _raise_if_any_failed(generator.outcomes)


def _read_entries(
    prompt: str | None, prompts: Path | None, encoding: Encoding | None, photos: Path | None, shared_inputs: Values
) -> list[PromptEntry]:
    reject_two_prompt_sources(prompt, prompts)
    if photos and prompts:
        raise click.UsageError("Give either --photos or --prompts; for a prompt for each photo, use a column `image`.")
    if photos and "init_image" in shared_inputs:
        raise click.UsageError("Give either --photos or --image.")
    if photos:
        return entries_for_photos(photos, prompt)
    if prompts:
        return read_prompts(prompts, _warn, encoding)
    if prompt is None and not shared_inputs.keys() & {"init_image", "control_image", "extra"}:
        raise click.UsageError("Give either a PROMPT or --prompts FILE, or --image if the pipeline has a prompt.")
    return [PromptEntry(line=None, values={"prompt": prompt})]


def _report_unfinished(outcomes: list[ImageJson], saved_before: int, total: int, as_json: bool) -> None:
    """Says what a batch that was cut short has made, and how to go on."""
    if as_json:
        click.echo(json.dumps(outcomes, indent=2))
    saved = saved_before + sum("file" in outcome for outcome in outcomes)
    print_progress(f"{saved} of {total} pictures are saved. To make the rest, run the same command with --resume")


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
    raise SdtritonError(
        f"{len(errors)} of {len(outcomes)} pictures failed, as listed above; the others are saved, "
        "and --resume tries only these again"
    )


def _warn(warning: str) -> None:
    """Prints a warning without garbling the progress bar."""
    tqdm.write(f"Warning: {warning}", sys.stderr)
