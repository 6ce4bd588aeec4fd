"""What the three stages share: holding a request's ticket, calling the graphs, and learning what they cost."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from ...client.errors import InvalidRequestError, UnavailableError
from ...client.fields import MAX_ROWS
from ...hardware.gpus import find_gpus
from ...pipeline.batches import Tensors, graph_rows
from ...pipeline.images.tiling import run_vae
from ...pipeline.request.job import Job
from ...pipeline.spec.manifest import model_name
from ..monitoring.tally import Tally
from ..scheduling.costs import Sample
from ..scheduling.device_queue import CANCELLED, DEADLINE_PASSED, StoppedError
from ..scheduling.estimates import Costs
from .graph_client import GraphClient
from .model import AsyncModel
from .responses import column, log_error

_TICK_SECONDS = 0.1


class Stage(AsyncModel):
    def load(self) -> None:
        self.tally = Tally(self.ledger, self.manifest.name)
        self.costs = Costs(self.ledger, self.manifest, self.queue.device)
        self._held: dict[int, asyncio.Task] = {}
        self._stop_reasons: dict[int, str] = {}
        self._has_news = asyncio.Event()
        self.start(self._keep_ticking())

    def tick(self) -> None:
        """Ten times a second, while the stage has work."""
        for ticket, reason in self.queue.stopped().items():
            if ticket in self._held and ticket not in self._stop_reasons:
                self._stop_reasons[ticket] = reason
                self._held[ticket].cancel()
        self.tally.flush()

    @cached_property
    def devices(self) -> int:
        return max(1, len(find_gpus().devices)) if self.on_gpu else 1

    def graph(self, name: str) -> GraphClient:
        # While a graph is busy with one call, its dynamic batcher merges the others. One that can't merge gets none
        # in advance, so that they wait here, in the queue's order, where they can still be cancelled.
        calls = self.devices * (MAX_ROWS if graph_rows(name, self.manifest) > 1 else 1)
        return GraphClient(model_name(self.manifest.name, name, self.generation), name, self.tally, calls)

    async def call_vae(self, graph: GraphClient, name: str, tensor: np.ndarray, job: Job, place: int) -> np.ndarray:
        output, warning = await run_vae(
            lambda piece: graph.call_for_picture({name: piece}, place), tensor, self.manifest, self.on_gpu
        )
        if warning and warning not in job.warnings:
            job.warnings.append(warning)
        return output

    async def answer(self, inputs: Tensors, sender: object) -> Tensors:
        try:
            return await self.handle(inputs)
        except Exception as error:
            self.tally.add("requests", _outcome(error))
            raise
        finally:
            self._has_news.set()

    @contextmanager
    def holding(self, ticket: int) -> Iterator[None]:
        """A cancel or a passed deadline raises StoppedError inside the block. Any error ends the ticket."""
        task = asyncio.current_task()
        assert task
        self._held[ticket] = task
        self._has_news.set()
        try:
            try:
                yield
            except asyncio.CancelledError:
                raise StoppedError(self._stop_reasons.get(ticket, CANCELLED)) from None
        except Exception as error:
            self.queue.end(ticket, _outcome(error))
            raise
        finally:
            self._held.pop(ticket, None)
            self._stop_reasons.pop(ticket, None)

    @contextmanager
    def learning(self, graph: str, rows: int, area: int, wanted: bool) -> Iterator[None]:
        """Beside other requests the time is mostly spent waiting for them, which says nothing about this graph."""
        start, alone = time.monotonic(), wanted and self.queue.is_alone()
        yield
        if alone and self.queue.is_alone():
            cost = self.costs.of(graph)
            cost.learn(Sample(rows, area, time.monotonic() - start))
            self.costs.store(graph, cost)

    async def _keep_ticking(self) -> None:
        while True:
            if not self._held and not self.tally.is_busy:
                await self._has_news.wait()
            await asyncio.sleep(_TICK_SECONDS)
            self._has_news.clear()
            try:
                self.tick()
            except Exception as error:
                log_error(error)


def _outcome(error: Exception) -> str:
    if isinstance(error, StoppedError):
        return {CANCELLED: "cancelled", DEADLINE_PASSED: "expired"}.get(str(error), "failed")
    if isinstance(error, UnavailableError):
        return "refused"
    return "invalid" if isinstance(error, InvalidRequestError) else "failed"


def unpack_jobs(inputs: Tensors) -> list[Job]:
    return [Job.unpack(packed) for packed in inputs["job"][:, 0]]


def pack_jobs(jobs: list[Job]) -> Tensors:
    return {"job": column([job.pack() for job in jobs])}
