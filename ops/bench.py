"""`ops bench`: load-tests a running server."""

import json
import re
from pathlib import Path
from typing import Any

import click
from webencodings import Encoding

from ..client import SdtritonError
from ..client.files.output_files import first_unused_path
from ..tuning.load_test.levels import Level
from ..tuning.load_test.perf_analyzer import find_perf_analyzer
from ..tuning.load_test.report import format_table, save_results
from ..tuning.load_test.runner import LoadTest
from ..tuning.workload import build_workload
from .options import json_option, name_option, parse_rates, print_progress, read_key, url_option
from .options.inputs import EXISTING_FILE, given_inputs, input_flags
from .options.output import bad_output_is_usage_error
from .options.workload import reject_two_prompt_sources, workload_options

_DEFAULT_CONCURRENCY = (1, 2, 4, 8)
_MAX_CONCURRENCY = 1024


def parse_concurrency(text: str) -> list[Level]:
    words = text.replace(",", " ").split()
    is_valid = all(re.fullmatch(r"[0-9]{1,4}", word) and 1 <= int(word) <= _MAX_CONCURRENCY for word in words)
    if not words or not is_valid:
        raise ValueError(
            f"{text!r} is not a list of callers; write numbers from 1 to {_MAX_CONCURRENCY}, such as 1,2,4"
        )
    return [Level(concurrency=int(word)) for word in words]


@click.command()
@workload_options
@click.option(
    "--concurrency",
    type=parse_concurrency,
    metavar="N,...",
    help="Requests in flight at each level. By default 1,2,4,8.",
)
@click.option("--rate", type=parse_rates, metavar="N,.../min", help="Poisson arrivals at each level, as /min or /s.")
@click.option(
    "--requests",
    type=click.IntRange(1, 100_000),
    metavar="N",
    help="Requests to send at each level. By default, enough for about 20 s.",
)
@input_flags(without=["job_id", "output_encoding", "previews"])
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for the results. By default bench, or a name like it if that exists.",
)
@click.option("--perf-analyzer", type=EXISTING_FILE, help="The binary to run. By default, the first that works.")
@click.option("--fetch", is_flag=True, help="If none works, download NVIDIA's wheel with pip, into ~/.cache/sdtriton.")
@url_option
@name_option
@json_option
@bad_output_is_usage_error()
def bench(
    prompt: str | None,
    prompts: Path | None,
    encoding: Encoding | None,
    photos: Path | None,
    concurrency: list[Level] | None,
    rate: list[float] | None,
    requests: int | None,
    output: Path | None,
    perf_analyzer: Path | None,
    fetch: bool,
    url: str,
    name: str,
    as_json: bool,
    **flags: Any,
) -> None:
    """Measure a running server with NVIDIA's perf_analyzer, on your prompts and photos."""
    levels = _choose_levels(concurrency, rate)
    reject_two_prompt_sources(prompt, prompts)
    workload = build_workload(prompt, prompts, encoding, photos, given_inputs(flags), print_progress)
    folder = output or first_unused_path(Path("bench"))
    load_test = LoadTest(url, name, workload, folder, print_progress)
    binary = find_perf_analyzer(perf_analyzer, fetch, print_progress)
    api_key = read_key() if load_test.needs_key() else None

    results = load_test.run(binary, levels, requests, api_key)

    saved = save_results(results, folder, print_progress)
    if as_json:
        click.echo(json.dumps(results, indent=2))
    else:
        click.echo(format_table(results["levels"]))
    print_progress(f"Saved {' and '.join(map(str, saved))}")
    if all(level["refused"] for level in results["levels"]):
        raise SdtritonError("The server refused at every level; ask for less, or raise its --max-wait")


def _choose_levels(concurrency: list[Level] | None, rates: list[float] | None) -> list[Level]:
    if concurrency and rates:
        raise click.UsageError("Give either --concurrency or --rate.")
    if concurrency:
        return concurrency
    if rates:
        return [Level(rate=rate) for rate in rates]
    return [Level(concurrency=count) for count in _DEFAULT_CONCURRENCY]
