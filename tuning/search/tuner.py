"""Tunes one pipeline: starts a server for it, runs the search, and stores the chosen settings as its defaults."""

import asyncio
from collections.abc import Awaitable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeVar

from ...client import AsyncClient
from ...client.fields import Values
from ...client.reporting import Report
from ...model_repository.tuning_file import Tuning, store_tuning, tuned_under
from ...pipeline.request.task_rules import supported_inputs
from ...pipeline.sampling.schedulers import usable_schedulers
from ...pipeline.spec.manifest import Manifest
from ...supervisor.triton_server import TritonServer
from .queueing import Goal
from .report import to_html, to_json, to_sentences
from .results import ImagePair, SearchResult
from .samples import Sample, choose_samples
from .sampling_settings import Choices, SamplingSettings
from .search import Search
from .trials import TrialRunner

T = TypeVar("T")

# This is long enough that admission control rejects none of the requests that are being timed.
_UNLIMITED_WAIT = 10**7


@dataclass(frozen=True)
class TuningOptions:
    """What the user asks of the search."""

    goal: Goal
    min_psnr: float
    # These two define full quality. None stands for export's default.
    scheduler: str | None
    steps: int | None
    sample_count: int
    round_seconds: float


@dataclass(frozen=True)
class TuningOutcome:
    """The search's result, with its summary for the terminal and its HTML page."""

    result: SearchResult
    summary: list[str]
    page: str


def tune_pipeline(
    repository: Path, manifest: Manifest, workload: list[Values], options: TuningOptions, report: Report
) -> TuningOutcome:
    """Searches for the pipeline's best settings, on a server of its own. It changes nothing in the repository."""
    untuned = manifest.untuned_defaults
    full_quality = SamplingSettings(options.scheduler or untuned.scheduler, options.steps or untuned.steps)
    at_full_quality = replace(manifest, defaults=replace(manifest.defaults, **full_quality.as_inputs()))
    samples = choose_samples(workload, at_full_quality, options.sample_count, report)

    report("Starting Triton")
    with TritonServer(repository, log=report, max_wait=_UNLIMITED_WAIT, only=manifest.name) as server:
        search = _search(server, manifest, samples, full_quality, options, report)
        result, image_pairs = asyncio.run(_fail_if_server_dies(search, server))
        title = f"{manifest.name} ({manifest.source}), {server.first_pipelines[0].placement.description}"
    summary = to_sentences(result, SamplingSettings.from_inputs(asdict(manifest.defaults)))
    return TuningOutcome(result, summary, to_html(result, summary, image_pairs, title))


def apply_result(repository: Path, manifest: Manifest, result: SearchResult) -> None:
    """Stores the chosen settings as the pipeline's defaults, along with the evidence for them."""
    tuning = Tuning(
        source=manifest.source,
        defaults=result.chosen.settings.as_inputs(),
        evidence=dict(to_json(result)),
        untuned=tuned_under(asdict(manifest.untuned_defaults)),
    )
    store_tuning(repository, manifest.name, tuning)


async def _search(
    server: TritonServer,
    manifest: Manifest,
    samples: list[Sample],
    full_quality: SamplingSettings,
    options: TuningOptions,
    report: Report,
) -> tuple[SearchResult, list[ImagePair]]:
    async with AsyncClient(server.url("grpc"), manifest.name, retries=0) as client:
        # This many requests fill every batch, with the next ones waiting.
        concurrency = 4 * manifest.limits.max_batch
        trials = TrialRunner(client, server.cost_estimates_of(manifest.name), samples, concurrency)
        choices = Choices(usable_schedulers(manifest), is_guided="guidance_cutoff" in supported_inputs(manifest))
        search = Search(trials, full_quality, options.goal, options.min_psnr, options.round_seconds, report, choices)
        result = await search.run()
        image_pairs = []
        for index, sample in enumerate(samples):
            reference = await trials.generate(full_quality, index)
            tuned = await trials.generate(result.chosen.settings, index)
            image_pairs.append(ImagePair(sample, reference.result.image, tuned.result.image))
    return result, image_pairs


async def _fail_if_server_dies(work: Awaitable[T], server: TritonServer) -> T:
    """Awaits the work, and checks the server every second, since a request to a dead process would never end."""
    task = asyncio.ensure_future(work)
    while True:
        done, _ = await asyncio.wait([task], timeout=1)
        if done:
            return task.result()
        server.require_alive()
