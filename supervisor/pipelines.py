"""Loads, replaces and unloads the pipelines in a running Triton, without losing an admitted request."""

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
from .memory import require_gpu_memory, require_host_memory
from .served_models import ServedPipeline
from .triton_process import TritonProcess

# For a request that is about to be admitted, and for an answer that is still on its way out.
_SETTLING_SECONDS = 1


class LoadedPipelines:
    """The pipelines in one Triton process."""

    def __init__(self, process: TritonProcess, repository: Path) -> None:
        self._process, self._repository = process, repository
        self._reload_ids = map(str, itertools.count(2))
        self.served: dict[str, ServedPipeline] = {}

    def start(self, pipelines: list[ServedPipeline]) -> None:
        """Starts Triton with these pipelines, and calibrates each."""
        for pipeline in pipelines:
            pipeline.write_models(self._repository, self._process.models, with_api_models=True)
            pipeline.write_ensemble(self._process.models)
        self._process.start(self._repository, has_gpu=any(each.placement.on_gpu for each in pipelines))
        # One at a time, or each would time the others.
        for pipeline in pipelines:
            self._calibrate(pipeline)
            self.served[pipeline.manifest.name] = pipeline

    def load(self, pipeline: ServedPipeline, report: Report) -> None:
        """Loads a pipeline, or a new export of one that is being served. A failure leaves the old one serving."""
        name = pipeline.manifest.name
        old = self.served.get(name)
        if old:
            if old.placement.devices != pipeline.placement.devices:
                raise SdtritonError(f"{name} would move to another device; run `ops deploy unload --name {name}` first")
            pipeline = replace(pipeline, reload_id=next(self._reload_ids))
        report(f"Loading and warming {name}, run by {pipeline.placement.description}")
        try:
            self._load_models(pipeline, is_new=old is None)
        except (SdtritonError, OSError, psutil.Error) as error:
            message = f"{name} could not be loaded: {error}"
            if old:
                message += (
                    "\nThe old one still serves; if both don't fit in memory, "
                    f"run `ops deploy unload --name {name}` first"
                )
            raise SdtritonError(message) from error
        self.served[name] = pipeline
        if old:
            self.wait_for_requests(report, name, old.reload_id)
            self._process.unload(old.model_names(old.stages))

    def unload(self, name: str, report: Report) -> None:
        """Rejects the pipeline's new requests, waits for the admitted ones, and unloads its models."""
        self._process.state.status.close_pipeline(name)
        self.wait_for_requests(report, name)
        self._process.unload([*(model_name(name, part) for part in API_MODELS), name])
        pipeline = self.served.pop(name)
        self._process.unload(pipeline.model_names(pipeline.stages))

    def wait_for_requests(
        self,
        report: Report,
        name: str | None = None,
        reload_id: str | None = None,
        more_will_come: Callable[[], bool] = lambda: False,
    ) -> None:
        """Waits until the admitted requests have ended: all, or one pipeline's, or those of one reload of it."""
        if count := self._process.state.requests.count_unfinished(name, reload_id):
            noun = "request" if count == 1 else "requests"
            report(f"Waiting for {count} accepted {noun} to end")
        busy_at = time.monotonic()
        while time.monotonic() < busy_at + _SETTLING_SECONDS:
            if fault := self._process.find_fault():
                raise SdtritonError(f"{fault} meanwhile; see the server's log")
            time.sleep(0.1)
            if more_will_come() or self._process.state.requests.count_unfinished(name, reload_id):
                busy_at = time.monotonic()

    def _load_models(self, pipeline: ServedPipeline, is_new: bool) -> None:
        """Loads the stages beside any old ones, and then points the ensemble at them. A failure unloads them again."""
        name, folder = pipeline.manifest.name, self._process.models
        models: list[str] = []
        try:
            require_gpu_memory([*self.served.values(), pipeline])
            require_host_memory(pipeline, self._process.processes)
            models = pipeline.write_models(self._repository, folder, with_api_models=is_new)
            if is_new:
                pipeline.write_ensemble(folder)
            for model in models:
                self._process.load(model)
            self._calibrate(pipeline)
            if read_manifest(self._repository, name) != pipeline.manifest:
                raise SdtritonError("it was exported again meanwhile")
            self._process.state.status.open_pipeline(name)
            pipeline.write_ensemble(folder)
            self._process.load(name)
        except (SdtritonError, OSError, psutil.Error):
            if is_new:
                models.append(name)
            with suppress(SdtritonError):
                self._process.unload(models)
            raise

    def _calibrate(self, pipeline: ServedPipeline) -> None:
        try:
            self._process.calibrate(model_name(pipeline.manifest.name, "prepare", pipeline.reload_id))
        except SdtritonError as error:
            raise SdtritonError(f"{pipeline.manifest.name} could not be timed: {error}") from error
