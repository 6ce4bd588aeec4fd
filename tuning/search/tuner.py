"""Runs the search on a server of its own."""

import asyncio
from typing import NamedTuple

from PIL import Image

from ...client import AsyncClient
from ...ops.options import tell
from ...pipeline.spec.manifest import Manifest
from ...supervisor.triton_server import TritonServer
from .queueing import Goal
from .samples import Sample
from .sampling_settings import Choice
from .search import Finding, Search
from .trials import Trials

Sheet = list[tuple[Sample, Image.Image, Image.Image]]


class Brief(NamedTuple):
    samples: list[Sample]
    full: Choice
    goal: Goal
    min_psnr: float
    seconds: float


def run_search(server: TritonServer, manifest: Manifest, brief: Brief) -> tuple[Finding, Sheet]:
    async def search() -> tuple[Finding, Sheet]:
        async with AsyncClient(server.url("grpc"), manifest.name, retries=0) as client:
            # Enough to fill every batch, with the next ones waiting.
            callers = 4 * manifest.limits.max_batch
            trials = Trials(client, server.cost_estimates_of(manifest.name), brief.samples, callers)
            finding = await Search(trials, brief.full, brief.goal, brief.min_psnr, brief.seconds, tell).run()
            full, tuned = [await trials.draw_all(option.choice) for option in (finding.full, finding.chosen)]
        images = ([drawn.result.image for drawn in column] for column in (full, tuned))
        return finding, list(zip(brief.samples, *images, strict=True))

    async def search_while_it_lives() -> tuple[Finding, Sheet]:
        """A request to a process that has died would never end."""
        searching = asyncio.ensure_future(search())
        while not (await asyncio.wait([searching], timeout=1))[0]:
            server.require_alive()
        return searching.result()

    return asyncio.run(search_while_it_lives())
