"""A worker: holds all of a pipeline's graphs on one device, times them, and starts the loop that runs them."""

from collections.abc import Callable, Mapping, Sequence

import torch

from ...hardware.cpus import max_concurrent_cpu_calls
from ...pipeline.engines import OUTPUT, Engine, OutOfMemoryError, Tensors, is_out_of_memory
from ...pipeline.engines.device import Device
from ...pipeline.generation import safety_checker_calls, with_caches
from ...pipeline.loras.files import LoraFolder
from ...pipeline.loras.inputs import PipelineLoras
from ...pipeline.previews import PreviewDecoder
from ...pipeline.request.job import Job
from ...pipeline.spec.capacity import max_images_per_call
from ...pipeline.spec.graph_inputs import Arrays
from ...pipeline.spec.manifest import Manifest
from ..monitoring.counters import Counters
from ..scheduling.batching import Concurrency
from ..scheduling.calibration import Calibration, calibrate
from .active_job import ActiveGeneration, ActiveJob
from .step_loop import ReadQueue, StepLoop


class Worker:
    """Call `calibrate`, or have its result from an earlier run, and then `start`."""

    def __init__(
        self,
        manifest: Manifest,
        engines: Mapping[str, Engine],
        device: Device,
        counters: Counters,
        may_overlap: bool = False,
        remote_gpus: int = 0,
        torch_threads: int | None = None,
        lora_folder: LoraFolder | None = None,
        preview_decoder: PreviewDecoder | None = None,
    ) -> None:
        """With `may_overlap`, a CPU may run several small calls at once.

        `remote_gpus` is for stock Triton, where the engines call other models: it is how many GPUs those run on.
        `torch_threads` is how many threads PyTorch may use in this worker's calls.
        A pipeline that takes LoRAs needs `lora_folder`.
        """
        self._manifest, self._device, self._counters = manifest, device, counters
        self._may_overlap, self._remote_gpus, self._torch_threads = may_overlap, remote_gpus, torch_threads
        self._on_gpu = bool(remote_gpus) or not device.is_cpu
        self._engines: dict[str, Engine] = {
            graph: _CountedEngine(graph, each, counters) for graph, each in engines.items()
        }
        self._preview_decoder = preview_decoder
        self._loras = None
        if manifest.architecture.loras:
            assert lora_folder
            self._loras = PipelineLoras(manifest, lora_folder, device)

    def calibrate(self) -> Calibration:
        """Times every graph, which warms it too."""
        self._set_up_thread()
        denoiser = self._manifest.architecture.denoisers[0]
        return calibrate(
            self._prepare_call,
            self._manifest,
            capacity=lambda side: max_images_per_call(self._manifest, denoiser, (side, side), 1, self._on_gpu),
            may_overlap=self._may_overlap,
            # On a GPU the first two calls at a shape take many times as long as the rest.
            min_calls=3 if self._on_gpu else 1,
        )

    def start(self, calibration: Calibration, read_queue: ReadQueue) -> StepLoop:
        engines = with_caches(self._engines, self._manifest, self._device, self._loras)
        concurrency = self._concurrency(calibration)
        return StepLoop(
            engines, self._device, calibration.costs, concurrency, read_queue, self._counters, self._set_up_thread
        )

    def make_generation(self, job: Job) -> ActiveGeneration:
        """Returns a job for the step loop, whose result is the job's image. It may read LoRAs from disk."""
        loras = self._loras.open(job.params.loras) if self._loras else None
        return ActiveGeneration(job, self._manifest, self._device, self._on_gpu, loras, self._preview_decoder)

    def make_safety_check(self, job: Job) -> ActiveJob:
        """Returns a job for the step loop, whose result is the safety checker's scores."""
        assert job.safety_checker_input is not None
        self._device.activate()
        calls = safety_checker_calls(job.safety_checker_input, self._device)
        return ActiveJob(job, calls, self._manifest, self._device)

    def _set_up_thread(self) -> None:
        """Each thread that calls the engines does this first."""
        self._device.activate()
        # The count is the thread's own, so other workers keep theirs. But a thread's first use of it, as here, takes
        # the last one that any thread set, so that must come before the setting.
        if self._torch_threads and self._torch_threads != torch.get_num_threads():
            torch.set_num_threads(self._torch_threads)

    def _concurrency(self, calibration: Calibration) -> Concurrency:
        if self._on_gpu:
            gpus = max(1, self._remote_gpus)
            return Concurrency(devices=gpus, max_calls=gpus)
        max_calls = 1
        if self._may_overlap:
            max_calls = max_concurrent_cpu_calls()
        max_pixels = max(2, self._manifest.architecture.cfg_batch_size) * self._manifest.limits.max_call_area
        return Concurrency(1, max_calls, calibration.overlap_area, max_pixels)

    def _prepare_call(self, graph: str, arrays: Arrays) -> Callable[[], None]:
        """Uploads the inputs, and returns a function that runs the graph on them and waits for it."""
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


class _CountedEngine:
    """An engine whose calls show in the metrics."""

    def __init__(self, graph: str, engine: Engine, counters: Counters) -> None:
        self._graph, self._engine, self._counters = graph, engine, counters

    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        results = self._engine.run(inputs, outputs)
        self._counters.add("graph_calls", self._graph, len(results["output"]))
        return results
