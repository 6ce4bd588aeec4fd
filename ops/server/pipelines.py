"""The pipelines in one Triton: bringing them in, replacing them and taking them out, with no accepted request lost."""

import itertools
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from ...client.errors import SdtritonError
from ...export.target import STOCK_CONFIG, Placement, Report
from ...hardware.cgroups import usable_memory
from ...pipeline.spec.manifest import FRONTS, STAGES, Manifest, model_name
from ...runtime.scheduling.controls import count_requests, set_closed
from .placement import link_ensemble, link_parts, runs_on_gpu
from .triton_process import TritonProcess

# For a request that is about to be admitted, and for an answer that is still on its way out.
_SETTLING_SECONDS = 1
# ONNX Runtime holds some weights twice while it loads them.
_MEMORY_A_WEIGHT = 1.4


@dataclass(frozen=True)
class Served:
    manifest: Manifest
    placement: Placement
    generation: str = ""

    def models(self, parts: tuple[str, ...]) -> list[str]:
        return [model_name(self.manifest.name, part, self.generation) for part in parts]


class Pipelines:
    def __init__(self, process: TritonProcess, repository: Path) -> None:
        self._process, self._repository = process, repository
        self._generations = map(str, itertools.count(2))
        self.served: dict[str, Served] = {}

    def start(self, pipelines: list[Served]) -> None:
        for pipeline in pipelines:
            self._link(pipeline, (*pipeline.manifest.graphs, *STAGES, *FRONTS))
            self._link_ensemble(pipeline)
        self._process.start(has_gpu_backend=any(each.placement.config == STOCK_CONFIG for each in pipelines))
        # One at a time, or each would time the others.
        for pipeline in pipelines:
            self._measure(pipeline)
            self.served[pipeline.manifest.name] = pipeline

    def bring_in(self, pipeline: Served, say: Report) -> None:
        """The new models load beside the old, and the ensemble then turns to them. A failure leaves the old serving."""
        name, old = pipeline.manifest.name, self.served.get(pipeline.manifest.name)
        if old and runs_on_gpu(old.manifest, old.placement) != runs_on_gpu(pipeline.manifest, pipeline.placement):
            raise SdtritonError(f"{name} would move to another device; run `ops deploy unload --name {name}` first")
        new = replace(pipeline, generation=next(self._generations) if old else "")
        parts = (*new.manifest.graphs, *STAGES, *(() if old else FRONTS))
        say(f"Loading and warming {name}, run by {new.placement.description}")
        try:
            self._require_memory(new)
            self._link(new, parts)
            if not old:
                self._link_ensemble(new)
            for model in new.models(parts):
                self._process.load(model)
            self._measure(new)
            if Manifest.read(self._repository, name) != new.manifest:
                raise SdtritonError("it was exported again meanwhile")
            set_closed(self._process.ledger, None, name)
            self._link_ensemble(new)
            self._process.load(name)
        except (SdtritonError, OSError, psutil.Error) as error:
            with suppress(SdtritonError):
                self._process.unload([*new.models(parts), *([] if old else [name])])
            state = (
                f"The old one still serves; if both don't fit in memory, run `ops deploy unload --name {name}` first"
            )
            raise SdtritonError(f"{name} could not be loaded: {error}" + (f"\n{state}" if old else "")) from error
        self.served[name] = new
        if old:
            self.wait_for_requests(say, name, old.generation)
            self._unload_generation(old)

    def take_out(self, name: str, say: Report) -> None:
        set_closed(self._process.ledger, f"the pipeline {name} is being unloaded", name)
        self.wait_for_requests(say, name)
        self._process.unload([*(model_name(name, front) for front in FRONTS), name])
        self._unload_generation(self.served.pop(name))

    def wait_for_requests(self, say: Report, name: str | None = None, generation: str | None = None) -> None:
        if count := count_requests(self._process.ledger, name, generation):
            say(f"Waiting for {count} accepted request{'s' * (count > 1)} to end")
        busy_at = time.monotonic()
        while time.monotonic() < busy_at + _SETTLING_SECONDS:
            if dead := self._process.find_dead():
                raise SdtritonError(f"The process of {dead} died meanwhile; see the server's log")
            time.sleep(0.1)
            if count_requests(self._process.ledger, name, generation):
                busy_at = time.monotonic()

    def _require_memory(self, pipeline: Served) -> None:
        """Otherwise the kernel would kill whichever process is largest, and with it the accepted requests."""
        if runs_on_gpu(pipeline.manifest, pipeline.placement):
            return
        weights = sum(file["size"] for graph in pipeline.manifest.graphs.values() for file in graph.files.values())
        used = sum(process.memory_info().rss for process in self._process.processes)
        free = min(psutil.virtual_memory().available, usable_memory() - used)
        if free < (needed := _MEMORY_A_WEIGHT * weights):
            raise SdtritonError(f"it needs {needed / 1e9:.1f} GB of memory, and {max(0, free) / 1e9:.1f} GB are free")

    def _unload_generation(self, pipeline: Served) -> None:
        # Triton knows that an ensemble needs its stages, but not that the stages need the graphs.
        self._process.unload(pipeline.models(STAGES))
        self._process.unload(pipeline.models(pipeline.manifest.architecture.graphs))

    def _measure(self, pipeline: Served) -> None:
        try:
            self._process.call(*pipeline.models(("prepare",)), prompt="", measure_only=True)
        except SdtritonError as error:
            raise SdtritonError(f"{pipeline.manifest.name} could not be timed: {error}") from error

    def _link(self, pipeline: Served, parts: tuple[str, ...]) -> None:
        name = pipeline.manifest.name
        link_parts(self._repository, name, parts, pipeline.placement, self._process.models, pipeline.generation)

    def _link_ensemble(self, pipeline: Served) -> None:
        name = pipeline.manifest.name
        link_ensemble(self._repository, name, pipeline.placement, self._process.models, pipeline.generation)
