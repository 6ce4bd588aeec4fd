"""One device's worker: all of a pipeline's graphs, what they cost there, and the loop that runs them."""

from collections.abc import Callable, Mapping, Sequence

import torch

from ...hardware.cpus import max_concurrent_cpu_calls
from ...pipeline.engines import OUTPUT, Engine, OutOfMemoryError, Tensors, is_out_of_memory
from ...pipeline.engines.device import Device
from ...pipeline.request.job import Job
from ...pipeline.spec.capacity import max_images_per_call
from ...pipeline.spec.graph_inputs import Arrays
from ...pipeline.spec.manifest import Manifest
from ...pipeline.text.prompt_cache import CachedTextEncoder
from ..monitoring.counters import Counters
from ..scheduling.batching import Concurrency
from ..scheduling.calibration import Calibration, calibrate
from ..scheduling.queued_request import QueuedRequest
from .active_job import ActiveGeneration, ActiveJob, screening
from .step_loop import StepLoop


class Worker:
    """Call `calibrate`, or have its result from an earlier run, and then `start`."""

    def __init__(
        self,
        manifest: Manifest,
        engines: Mapping[str, Engine],
        device: Device,
        tally: Counters,
        may_overlap: bool = False,
        remote_gpus: int = 0,
    ) -> None:
        """With `may_overlap`, a CPU's small calls run at once. `remote_gpus` are those of Triton's own backends."""
        self._manifest, self._device, self._tally = manifest, device, tally
        self._may_overlap, self._remote_gpus = may_overlap, remote_gpus
        self._on_gpu = bool(remote_gpus) or not device.is_cpu
        self._engines: dict[str, Engine] = {graph: _Counted(graph, each, tally) for graph, each in engines.items()}

    def calibrate(self) -> Calibration:
        """Times every graph, which warms it too."""
        self._device.activate()
        denoiser = self._manifest.architecture.denoisers[0]
        return calibrate(
            self._prepare_call,
            self._manifest,
            capacity=lambda side: max_images_per_call(self._manifest, denoiser, (side, side), 1, self._on_gpu),
            may_overlap=self._may_overlap,
            # On a GPU the first two calls at a shape take many times as long as the rest.
            least_calls=3 if self._on_gpu else 1,
        )

    def start(self, calibration: Calibration, read_queue: Callable[[], tuple[list[QueuedRequest], float]]) -> StepLoop:
        manifest = self._manifest
        lanes = Concurrency(max(1, self._remote_gpus), max(1, self._remote_gpus))
        if not self._on_gpu:
            room = max(2, manifest.architecture.cfg_batch_size) * manifest.limits.max_call_area
            lanes = Concurrency(
                1, max_concurrent_cpu_calls() if self._may_overlap else 1, calibration.overlap_area, room
            )
        engines = self._engines | {"text_encoder": CachedTextEncoder(self._engines["text_encoder"], self._device)}
        return StepLoop(engines, self._device, calibration.costs, lanes, read_queue, self._tally)

    def picture(self, job: Job) -> ActiveGeneration:
        """For the loop. Its result is the picture's pixels."""
        return ActiveGeneration(job, self._manifest, self._device, self._on_gpu)

    def screening(self, job: Job) -> ActiveJob:
        """For the loop. Its result is the safety checker's scores."""
        self._device.activate()
        return screening(job, self._manifest, self._device)

    def _prepare_call(self, graph: str, arrays: Arrays) -> Callable[[], None]:
        inputs = {name: self._device.upload(array) for name, array in arrays.items()}

        @torch.inference_mode()
        def call() -> None:
            try:
                self._engines[graph].run(inputs)
                self._device.synchronize()
            except Exception as error:
                if is_out_of_memory(error):
                    raise OutOfMemoryError(graph) from error
                raise

        return call


class _Counted:
    """An engine whose calls show in the metrics."""

    def __init__(self, graph: str, engine: Engine, tally: Counters) -> None:
        self._graph, self._engine, self._tally = graph, engine, tally

    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        results = self._engine.run(inputs, outputs)
        self._tally.add("graph_calls", f"{self._graph},{results['output'].shape[0]}")
        return results
