"""`ops tune`."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from webencodings import Encoding

from ..client.errors import SdtritonError
from ..client.fields import SCHEDULERS
from ..client.files.output_files import check_writable, write_beside, write_over
from ..deployment.requirements import require_server_extra
from ..tuning.search.queueing import Goal
from ..tuning.search.sampling_settings import Choice
from ..tuning.workload import gather_inputs, workload_options
from .options import find_pipelines, json_option, name_option, parse_rates, parse_seconds, repository_option, tell
from .options.inputs import given_inputs, input_flags

# Nothing is refused while it is being timed.
_NO_MAX_WAIT = 10**7


def parse_rate(text: str) -> float:
    rate, *others = parse_rates(text)
    if others:
        raise ValueError(f"{text!r} is more than one rate; write such as 40/min")
    return rate


@click.command()
@workload_options
@click.option("--rate", type=parse_rate, metavar="N/min", help="The requests that must be served, a minute or /s.")
@click.option("--p95", type=parse_seconds, metavar="SECONDS", help="19 requests in 20 must end within this.")
@click.option(
    "--min-psnr",
    type=click.FloatRange(0, 60),
    metavar="DB",
    default=20,
    show_default=True,
    help="The least quality to accept, against the full-quality picture.",
)
@click.option("--scheduler", type=click.Choice(SCHEDULERS), help="That of full quality. By default, export's.")
@click.option("--steps", type=click.IntRange(1, 500), metavar="N", help="Those of full quality. By default, export's.")
@input_flags(without=[*Choice._fields, "job_id", "output_encoding", "deadline", "priority"])
@click.option(
    "--samples",
    type=click.IntRange(1, 64),
    metavar="N",
    default=8,
    show_default=True,
    help="How many of the inputs stand for them all.",
)
@click.option(
    "--search-time",
    type=parse_seconds,
    metavar="SECONDS",
    default="60",
    show_default=True,
    help="For a round of the search; the real runs scale with it. A slow device takes longer.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The report's file. By default tune.html, or a name like it if that exists.",
)
@click.option("--apply", is_flag=True, help="Store the settings as the pipeline's defaults.")
@click.option("--reset", is_flag=True, help="Give the pipeline export's defaults back, and measure nothing.")
@repository_option
@name_option
@json_option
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
    """Find whether this device can hold your traffic, and with which settings."""
    if reset and (rate or p95 or apply):
        raise click.UsageError("Give either --reset, or --rate and --p95.")
    if not reset and not (rate and p95):
        raise click.UsageError("Give the traffic to hold, such as --rate 40/min --p95 10s.")
    require_server_extra()
    from ..model_repository.tuning_file import Tuning, read_tuning, store_tuning
    from ..supervisor.triton_server import TritonServer
    from ..tuning.search.report import to_html, to_json, to_sentences
    from ..tuning.search.samples import choose_samples
    from ..tuning.search.tuner import Brief, run_search

    (manifest,) = find_pipelines(repository, name)
    reload = f"a running server takes them up with: ops deploy reload --repository {shlex.quote(str(repository))}"
    if not (rate and p95):
        store_tuning(repository, name, None)
        click.echo(f"{name} has export's defaults; {reload}")
        return
    path = output or Path("tune.html")
    check_writable(path)
    if apply:
        check_writable(repository, is_folder=True)
        read_tuning(repository, name)
    full = Choice(scheduler or manifest.untuned_defaults.scheduler, steps or manifest.untuned_defaults.steps)
    untuned = replace(manifest, defaults=replace(manifest.defaults, **full._asdict()))
    inputs = gather_inputs(prompt, prompts, encoding, photos, given_inputs(flags))
    brief = Brief(choose_samples(inputs, untuned, samples), full, Goal(rate, p95), min_psnr, search_time)

    tell("Starting Triton")
    with TritonServer(repository, log=tell, max_wait=_NO_MAX_WAIT, only=name) as server:
        finding, sheet = run_search(server, manifest, brief)
        title = f"{name} ({manifest.source}), {server.first_pipelines[0].placement.description}"
    lines = to_sentences(finding, Choice(*(getattr(manifest.defaults, field) for field in Choice._fields)))
    path = (write_over if output else write_beside)(path, to_html(finding, lines, sheet, title).encode())
    report, is_applied = to_json(finding), apply and finding.verdict != "can't hold"
    if is_applied:
        tuning = Tuning(
            manifest.source, finding.chosen.choice.as_inputs(), dict(report), vars(manifest.untuned_defaults)
        )
        store_tuning(repository, name, tuning)
        lines.append(f"These are now the defaults of {name}; {reload}")
    click.echo(
        json.dumps({**report, "applied": is_applied, "report": str(path)}, indent=2) if as_json else "\n".join(lines)
    )
    tell(f"Saved {path}")
    if apply and not is_applied:
        raise SdtritonError("Nothing was applied, since no settings hold; ask for less, or lower --min-psnr")
