"""The pipelines in one Triton: bringing them in, replacing them and taking them out, with no accepted request lost."""

import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from ..client.errors import SdtritonError
from ..client.reporting import Report
from ..model_repository.manifest_file import read_manifest
from ..pipeline.spec.manifest import API_MODELS, model_name
from ..runtime.state.server_status import count_requests, set_closed
from .memory import require_gpu_memory, require_host_memory
from .served_models import ServedPipeline
from .triton_process import TritonProcess

# For a request that is about to be admitted, and for an answer that is still on its way out.
_SETTLING_SECONDS = 1


class Pipelines:
    def __init__(self, process: TritonProcess, repository: Path) -> None:
        self._process, self._repository = process, repository
        self._generations = map(str, itertools.count(2))
        self.served: dict[str, ServedPipeline] = {}

    def start(self, pipelines: list[ServedPipeline]) -> None:
        for pipeline in pipelines:
            pipeline.write_parts(self._repository, self._process.models, with_api_models=True)
            pipeline.write_ensemble(self._process.models)
        self._process.start(self._repository, has_gpu=any(each.placement.on_gpu for each in pipelines))
        # One at a time, or each would time the others.
        for pipeline in pipelines:
            self._measure(pipeline)
            self.served[pipeline.manifest.name] = pipeline

    def bring_in(self, pipeline: ServedPipeline, say: Report) -> None:
        """The new models load beside the old, and the ensemble then turns to them. A failure leaves the old serving."""
        name, old = pipeline.manifest.name, self.served.get(pipeline.manifest.name)
        if old and old.placement.devices != pipeline.placement.devices:
            raise SdtritonError(f"{name} would move to another device; run `ops deploy unload --name {name}` first")
        new = replace(pipeline, generation=next(self._generations) if old else "")
        models: list[str] = []
        say(f"Loading and warming {name}, run by {new.placement.description}")
        try:
            require_gpu_memory([*self.served.values(), new])
            require_host_memory(new, self._process.processes)
            models = new.write_parts(self._repository, self._process.models, with_api_models=not old)
            if not old:
                new.write_ensemble(self._process.models)
            for model in models:
                self._process.load(model)
            self._measure(new)
            if read_manifest(self._repository, name) != new.manifest:
                raise SdtritonError("it was exported again meanwhile")
            set_closed(self._process.ledger, None, name)
            new.write_ensemble(self._process.models)
            self._process.load(name)
        except (SdtritonError, OSError, psutil.Error) as error:
            with suppress(SdtritonError):
                self._process.unload([*models, *([] if old else [name])])
            state = (
                f"The old one still serves; if both don't fit in memory, run `ops deploy unload --name {name}` first"
            )
            raise SdtritonError(f"{name} could not be loaded: {error}" + (f"\n{state}" if old else "")) from error
        self.served[name] = new
        if old:
            self.wait_for_requests(say, name, old.generation)
            self._process.unload(old.models(old.stages))

    def take_out(self, name: str, say: Report) -> None:
        set_closed(self._process.ledger, f"the pipeline {name} is being unloaded", name)
        self.wait_for_requests(say, name)
        self._process.unload([*(model_name(name, front) for front in API_MODELS), name])
        pipeline = self.served.pop(name)
        self._process.unload(pipeline.models(pipeline.stages))

    def wait_for_requests(
        self,
        say: Report,
        name: str | None = None,
        generation: str | None = None,
        more_will_come: Callable[[], bool] = lambda: False,
    ) -> None:
        if count := count_requests(self._process.ledger, name, generation):
            say(f"Waiting for {count} accepted request{'s' * (count > 1)} to end")
        busy_at = time.monotonic()
        while time.monotonic() < busy_at + _SETTLING_SECONDS:
            if fault := self._process.find_fault():
                raise SdtritonError(f"{fault} meanwhile; see the server's log")
            time.sleep(0.1)
            if more_will_come() or count_requests(self._process.ledger, name, generation):
                busy_at = time.monotonic()

    def _measure(self, pipeline: ServedPipeline) -> None:
        try:
            self._process.call(*pipeline.models(("prepare",)), prompt="", measure_only=True)
        except SdtritonError as error:
            raise SdtritonError(f"{pipeline.manifest.name} could not be timed: {error}") from error
