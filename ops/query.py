import asyncio
import json
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm
from webencodings import Encoding

from ..client import AsyncClient, InvalidRequestError, SdtritonError, ServerError, UnavailableError
from ..client.errors import without_row
from ..client.fields import Values
from ..client.files.output_files import Destination
from ..client.files.prompts import Entry, encoding_option, read_prompts
from .options import json_option, name_option, read_key, url_option
from .options.inputs import EXISTING_FILE, given_inputs, input_flags
from .progress_bar import ProgressBar

_FLAGGED = "the safety checker flagged the picture with seed {seed}, so it is not saved; try another prompt or seed"


@dataclass(frozen=True)
class _Order:
    """One picture to get."""

    number: int
    line: int | None
    values: Values


@click.command()
@click.argument("prompt", required=False)
@click.option("--prompts", type=EXISTING_FILE, help="A prompt a line, or CSV, TSV or JSON Lines that names inputs.")
@encoding_option
@click.option("-o", "--output", metavar="PATH", help="A file, or a folder/. By default, named after prompt and seed.")
@click.option(
    "-n", "count", type=click.IntRange(1, 10_000), metavar="N", default=1, help="Pictures a prompt, with rising seeds."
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
    **inputs: Any,
) -> None:
    """Get pictures from a running server."""
    flags = given_inputs(inputs)
    if (prompt is None) == (prompts is None):
        raise click.UsageError("Give either a PROMPT or --prompts FILE.")
    client = AsyncClient(url, name, retries=retries, api_key=read_key())
    entries = read_prompts(prompts, _warn, encoding) if prompts else [Entry(0, {"prompt": prompt})]
    total = len(entries) * count
    destination = Destination(output, total, numbered=prompts is not None, with_settings=not no_metadata)
    for values in (flags, *(entry.values for entry in entries)):
        destination.settle_format(values)

    reports: dict[int, dict[str, Any]] = {}
    progress = ProgressBar(total)

    def report_failure(order: _Order, message: str, **details: Any) -> None:
        reports[order.number] = {"line": order.line, "error": message, **details}
        if total > 1:
            tqdm.write(f"Failed: {message}", sys.stderr)

    async def work(orders: Iterator[_Order]) -> None:
        for order in orders:
            place = f"{prompts}, line {order.line}: " if order.line else ""
            try:
                result = await client.generate(**order.values, on_progress=progress.show_job if total == 1 else None)
            except (InvalidRequestError, ServerError, UnavailableError) as error:
                progress.end_job()
                # Every row is row 0 of its own request.
                failure = type(error)(place + without_row(error))
                if not prompts:
                    raise failure from error
                report_failure(order, str(failure))
            else:
                progress.end_job()
                if result.info["flagged"]:
                    report_failure(order, place + _FLAGGED.format(seed=result.info["seed"]), info=result.info)
                    continue
                path = destination.save(order.number, result)
                reports[order.number] = {"file": str(path), "info": result.info}
                for warning in result.info["warnings"]:
                    _warn(place + warning)
                if not as_json:
                    tqdm.write(f"{path}  ({result.info['width']}x{result.info['height']}, seed {result.info['seed']})")

    async def work_concurrently() -> None:
        orders = _orders(entries, flags, count)
        async with client:
            workers = [asyncio.create_task(work(orders)) for _ in range(min(concurrency, total))]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                # Each has the server cancel its job, before the client closes.
                await asyncio.gather(*workers, return_exceptions=True)

    with closing(progress):
        asyncio.run(work_concurrently())
    if as_json:
        click.echo(json.dumps([reports[number] for number in sorted(reports)], indent=2))
    failures = [report["error"] for report in reports.values() if "error" in report]
    if failures and total == 1:
        raise SdtritonError(failures[0])
    if failures:
        raise SdtritonError(f"{len(failures)} of {total} pictures failed, as listed above; the others are saved")


def _orders(entries: list[Entry], flags: Values, count: int) -> Iterator[_Order]:
    for index, entry in enumerate(entries):
        values = {**flags, **entry.values}
        for copy in range(count):
            seed = {"seed": values["seed"] + copy} if values.get("seed", -1) >= 0 else {}
            number = index * count + copy + 1
            # Jobs that run at once can't share a handle.
            shared = "job_id" in values and (count > 1 or ("job_id" not in entry.values and len(entries) > 1))
            handle = {"job_id": f"{values['job_id']}-{number}"} if shared else {}
            yield _Order(number, entry.line or None, {**values, **seed, **handle})


def _warn(warning: str) -> None:
    tqdm.write(f"Warning: {warning}", sys.stderr)
