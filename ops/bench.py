"""`ops bench`."""

import itertools
import json
import math
import re
import shlex
import time
from pathlib import Path
from typing import Any

import click
from webencodings import Encoding

from ..client import AccessDeniedError, Client, InvalidRequestError, SdtritonError
from ..client.errors import without_row
from ..client.files.output_files import check_writable, write_over
from ..client.transport import Address
from ..tuning.load_test.input_data import to_input_data, with_blank_photos
from ..tuning.load_test.levels import Level, measure, perf_analyzer_command
from ..tuning.load_test.perf_analyzer import find_perf_analyzer
from ..tuning.load_test.report import draw_plot, format_table
from ..tuning.load_test.unnamed_files import nameless_file
from ..tuning.workload import gather_inputs, workload_options
from .options import json_option, name_option, parse_rates, read_key, tell, url_option
from .options.inputs import EXISTING_FILE, given_inputs, input_flags

_DEFAULT_CALLERS = (1, 2, 4, 8)
_SECONDS_A_LEVEL = 20
_MOST_CALLERS = 1024


def parse_callers(text: str) -> list[Level]:
    words = text.replace(",", " ").split()
    if not words or not all(re.fullmatch(r"[0-9]{1,4}", word) and 1 <= int(word) <= _MOST_CALLERS for word in words):
        raise ValueError(f"{text!r} is not a list of callers; write numbers from 1 to {_MOST_CALLERS}, such as 1,2,4")
    return [Level(callers=int(word)) for word in words]


@click.command()
@workload_options
@click.option("--concurrency", type=parse_callers, metavar="N,...", help="Callers at each level. By default 1,2,4,8.")
@click.option("--rate", type=parse_rates, metavar="N,.../min", help="Poisson arrivals at each level, a minute or /s.")
@click.option("--requests", type=click.IntRange(1, 100_000), metavar="N", help="At each level. By default, about 20 s.")
@input_flags(without=["job_id", "output_encoding"])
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
    if concurrency and rate:
        raise click.UsageError("Give either --concurrency or --rate.")
    address = Address.parse(url)
    inputs = gather_inputs(prompt, prompts, encoding, photos, given_inputs(flags))
    input_data = to_input_data(inputs)
    binary = find_perf_analyzer(perf_analyzer, fetch, tell)

    key = _key_if_needed(url)
    with Client(url, name, api_key=key) as client, nameless_file() as input_file:
        tell("Trying one request")
        try:
            alone = sum(client.generate(**inputs[0]).info["timings"].values())
        except InvalidRequestError as error:
            raise InvalidRequestError(without_row(error)) from error
        folder = output or _unused_folder()
        check_writable(folder, is_folder=True)
        input_file.write_text(json.dumps(input_data))
        # Results get passed around, so the copy that is kept has none of the photos.
        kept_file = write_over(folder / "input.json", json.dumps(with_blank_photos(input_data)).encode())
        results = []
        levels = concurrency or [Level(rate=a_minute) for a_minute in rate or ()]
        for level in levels or [Level(callers=callers) for callers in _DEFAULT_CALLERS]:
            count = requests or _default_count(level, alone)
            command = perf_analyzer_command(address, name, input_file, level, count)
            if key:
                command += ["-H", f"Authorization: Bearer {key}"]
            tell(f"{level.label}: {count} requests")
            to_repeat = shlex.join(["perf_analyzer", *perf_analyzer_command(address, name, kept_file, level, count)])
            results.append({**measure(binary, command, level), "command": to_repeat})
            if results[-1]["refused"]:
                _wait_until_idle(client, name)

    report = {"url": url, "name": name, "perf_analyzer": binary.version, "inputs": len(inputs), "levels": results}
    saved = [write_over(folder / "results.json", json.dumps(report, indent=2).encode())]
    try:
        saved.append(write_over(folder / "plot.png", draw_plot(results, name)))
    except ImportError:
        tell("Warning: the plot needs matplotlib; run `pip install matplotlib`")
    click.echo(json.dumps(report, indent=2) if as_json else format_table(results))
    tell(f"Saved {' and '.join(map(str, saved))}")
    if all(result["refused"] for result in results):
        raise SdtritonError("The server refused at every level; ask for less, or raise its --max-wait")


def _key_if_needed(url: str) -> str | None:
    """perf_analyzer takes it only on its command line, which this machine's other users can read."""
    try:
        with Client(url) as client:
            client.status()
    except AccessDeniedError:
        return read_key()
    return None


def _default_count(level: Level, seconds_alone: float) -> int:
    if level.rate:
        return max(10, math.ceil(level.rate / 60 * _SECONDS_A_LEVEL))
    return max(3, 2 * level.callers, min(1000, round(_SECONDS_A_LEVEL / max(seconds_alone, 0.01))))


def _unused_folder() -> Path:
    names = itertools.chain(["bench"], (f"bench-{number}" for number in itertools.count(2)))
    return next(path for path in map(Path, names) if not path.exists())


def _wait_until_idle(client: Client, name: str) -> None:
    """perf_analyzer leaves its other requests behind. Others' traffic may never end, so the wait has a bound."""
    start = time.monotonic()
    while (load := client.status()["pipelines"][name]["load"])["queued"]:
        if time.monotonic() > start + load["max_wait"]:
            return
        time.sleep(0.2)
