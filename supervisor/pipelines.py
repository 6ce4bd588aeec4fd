"""Loads, replaces and unloads the pipelines in a running Triton, without losing an admitted request."""

import itertools
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from ..client.errors import SdtritonError
from ..client.reporting import Report
from ..model_repository.manifest_file import read_manifest
from ..pipeline.spec.manifest import API_MODELS, model_name
from ..runtime.state.run_folder import device_model_name
from .memory import require_gpu_memory, require_host_memory
from .served_models import ServedPipeline, write_device_model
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
        folder = self._process.models
        for pipeline in pipelines:
            pipeline.write_models(folder, with_api_models=True)
            pipeline.write_ensemble(folder)
        for device in _devices_of(pipelines):
            write_device_model(folder, device, pipelines)
        self._process.start(self._repository, has_gpu=any(each.placement.on_gpu for each in pipelines))
        for pipeline in pipelines:
            self._finish_loading(pipeline)
            self.served[pipeline.manifest.name] = pipeline

    def load(self, pipeline: ServedPipeline, report: Report) -> None:
        """Loads a pipeline, or another version of one that is being served. A failure leaves the old one serving."""
        name = pipeline.manifest.name
        old = self.served.get(name)
        if old:
            if old.placement.devices != pipeline.placement.devices:
                raise SdtritonError(f"{name} would move to another device; run `ops deploy unload --name {name}` first")
            pipeline = replace(pipeline, reload_id=next(self._reload_ids))
        report(f"Loading and warming {pipeline.title}, run by {pipeline.placement.description}")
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
            self._unload_stages(old)

    def unload(self, name: str, report: Report) -> None:
        """Rejects the pipeline's new requests, waits for the admitted ones, and unloads its models."""
        self._process.state.status.close_pipeline(name)
        self.wait_for_requests(report, name)
        self._process.unload([*(model_name(name, part) for part in API_MODELS), name])
        self._unload_stages(self.served.pop(name))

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
            require_host_memory(pipeline, self.served.values(), self._process.processes)
            models = pipeline.write_models(folder, with_api_models=is_new)
            if is_new:
                pipeline.write_ensemble(folder)
            self._load_workers(pipeline)
            for model in models:
                self._process.load(model)
            self._finish_loading(pipeline)
            self._process.state.status.open_pipeline(name)
            pipeline.write_ensemble(folder)
            self._process.load(name)
        except (SdtritonError, OSError, psutil.Error):
            if is_new:
                models.append(name)
            with suppress(SdtritonError):
                self._process.unload(models)
                self._unload_workers(pipeline)
            raise

    def _finish_loading(self, pipeline: ServedPipeline) -> None:
        """Calibrates a pipeline whose stages have loaded, and checks that they were given that version's files."""
        name = pipeline.manifest.name
        self._process.calibrate(model_name(name, "prepare", pipeline.reload_id))
        if read_manifest(pipeline.folder, name) != pipeline.manifest:
            raise SdtritonError(f"{name} was exported again while it loaded")

    def _load_workers(self, pipeline: ServedPipeline) -> None:
        for device, stage in pipeline.hosted_stages.items():
            if device in _devices_of(self.served.values()):
                self._process.load_stage(stage)
            else:
                self._process.load(write_device_model(self._process.models, device, [pipeline]))

    def _unload_stages(self, pipeline: ServedPipeline) -> None:
        """Unloads a pipeline that the ensemble no longer calls, and that is not in `served`."""
        # These go first, since Triton keeps them for any request that is under way, even one not yet admitted.
        self._process.unload(pipeline.stage_models)
        if self._process.state.requests.count_unfinished(pipeline.manifest.name, pipeline.reload_id):
            self.wait_for_requests(lambda line: None, pipeline.manifest.name, pipeline.reload_id)
        self._unload_workers(pipeline)

    def _unload_workers(self, pipeline: ServedPipeline) -> None:
        """A device's process ends with its last pipeline, since only that frees a CUDA context."""
        for device, stage in pipeline.hosted_stages.items():
            if device in _devices_of(self.served.values()):
                self._process.unload_stage(stage)
            else:
                self._process.unload([device_model_name(device)])


def _devices_of(pipelines: Iterable[ServedPipeline]) -> set[str]:
    return {device for pipeline in pipelines for device in pipeline.placement.devices}
