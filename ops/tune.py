"""`ops tune`: finds the settings with which this device serves the user's traffic."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from webencodings import Encoding

from ..client.errors import SdtritonError
from ..client.fields import SCHEDULERS
from ..client.files.output_files import check_writable, write_output
from ..deployment.requirements import require_server_extra
from ..tuning.search.queueing import Goal
from ..tuning.search.sampling_settings import TUNED_INPUTS
from ..tuning.workload import build_workload
from .options import (
    find_pipelines,
    json_option,
    name_option,
    parse_rates,
    parse_seconds,
    print_progress,
    repository_option,
)
from .options.inputs import given_inputs, input_flags
from .options.output import bad_output_is_usage_error
from .options.workload import reject_two_prompt_sources, workload_options

if TYPE_CHECKING:
    from ..tuning.search.tuner import TuningOutcome

_DEFAULT_OUTPUT = Path("tune.html")


def parse_rate(text: str) -> float:
    rates = parse_rates(text)
    if len(rates) > 1:
        raise ValueError(f"{text!r} is more than one rate; write such as 40/min")
    return rates[0]


@click.command()
@workload_options
@click.option("--rate", type=parse_rate, metavar="N/min", help="The request rate to serve, as /min or /s.")
@click.option("--p95", type=parse_seconds, metavar="SECONDS", help="The latency that 95% of requests must stay within.")
@click.option(
    "--min-psnr",
    type=click.FloatRange(0, 60),
    metavar="DB",
    default=20,
    show_default=True,
    help="The lowest quality to accept, as PSNR against the full-quality image.",
)
@click.option("--scheduler", type=click.Choice(SCHEDULERS), help="The scheduler at full quality. By default, export's.")
@click.option("--steps", type=click.IntRange(1, 500), metavar="N", help="Steps at full quality. By default, export's.")
@input_flags(without=[*TUNED_INPUTS, "job_id", "output_encoding", "previews", "deadline", "priority"])
@click.option(
    "--samples",
    type=click.IntRange(1, 64),
    metavar="N",
    default=8,
    show_default=True,
    help="How many of your prompts and photos to measure with.",
)
@click.option(
    "--search-time",
    type=parse_seconds,
    metavar="SECONDS",
    default="60",
    show_default=True,
    help="The time for one round of the search; the timed trials scale with it. A slow device takes longer.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The report's file. By default tune.html, or a name like it if that exists.",
)
@click.option("--apply", is_flag=True, help="Store the settings as the pipeline's defaults.")
@click.option("--reset", is_flag=True, help="Restore the defaults that export set, and measure nothing.")
@repository_option
@name_option
@json_option
@bad_output_is_usage_error()
def tune(
    prompt: str | None,
    prompts: Path | None,
    encoding: Encoding | None,
    photos: Path | None,
    rate: float | None,
    p95: float | None,
    min_psnr: float,
    scheduler: str | None,
    steps: int | None,
    samples: int,
    search_time: float,
    output: Path | None,
    apply: bool,
    reset: bool,
    repository: Path,
    name: str,
    as_json: bool,
    **flags: Any,
) -> None:
    """Find whether this device can serve your traffic, and with which settings."""
    if reset:
        if rate or p95 or apply:
            raise click.UsageError("Give either --reset, or --rate and --p95.")
        _reset(repository, name)
        return
    if not rate or not p95:
        raise click.UsageError("Give the traffic to hold, such as --rate 40/min --p95 10s.")
    require_server_extra()
    from ..tuning.search.tuner import TuningOptions, apply_result, tune_pipeline

    (manifest,) = find_pipelines(repository, name)
    check_writable(output or _DEFAULT_OUTPUT)
    if apply:
        _check_can_apply(repository, name)
    reject_two_prompt_sources(prompt, prompts)
    workload = build_workload(prompt, prompts, encoding, photos, given_inputs(flags), print_progress)
    options = TuningOptions(Goal(rate, p95), min_psnr, scheduler, steps, samples, search_time)

    outcome = tune_pipeline(repository, manifest, workload, options, print_progress)

    page_path = write_output(output, _DEFAULT_OUTPUT, outcome.page.encode())
    is_applied = apply and outcome.result.meets_goal
    if is_applied:
        apply_result(repository, manifest, outcome.result)
    if as_json:
        _print_json(outcome, is_applied, page_path)
    else:
        click.echo("\n".join(outcome.summary))
        if is_applied:
            click.echo(f"These are now the defaults of {name}; {_how_to_reload(repository)}")
    print_progress(f"Saved {page_path}")
    if apply and not is_applied:
        raise SdtritonError("Nothing was applied, since no settings hold; ask for less, or lower --min-psnr")


def _reset(repository: Path, name: str) -> None:
    require_server_extra()
    from ..model_repository.tuning_file import store_tuning

    # This rejects a wrong --name.
    find_pipelines(repository, name)
    store_tuning(repository, name, None)
    click.echo(f"{name} has export's defaults; {_how_to_reload(repository)}")


def _check_can_apply(repository: Path, name: str) -> None:
    """Fails before the long search if the repository is read-only, or if its tuning file is damaged or too new."""
    from ..model_repository.tuning_file import read_tuning

    check_writable(repository, is_folder=True)
    read_tuning(repository, name)


def _print_json(outcome: "TuningOutcome", is_applied: bool, page_path: Path) -> None:
    from ..tuning.search.report import to_json

    click.echo(json.dumps({**to_json(outcome.result), "applied": is_applied, "report": str(page_path)}, indent=2))


def _how_to_reload(repository: Path) -> str:
    return f"a running server takes them up with: ops deploy reload --repository {shlex.quote(str(repository))}"
