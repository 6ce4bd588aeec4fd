"""Builds and checks a pipeline's engines. Those that are up to date are kept, and PyTorch runs those that fail."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ....client.errors import ServerError
from ....client.reporting import Report
from ....hardware import gpus
from ....pipeline.engines import ENGINE_TITLES, ONNXRUNTIME, TENSORRT, TORCH
from ....pipeline.engines.device import Device, open_device
from ....pipeline.engines.opening import on_device, open_on_gpu
from ....pipeline.engines.requirements import require_tensorrt
from ....pipeline.engines.tensorrt_library import tensorrt_version
from ....pipeline.engines.torch_engine import StoredModules, TorchEngine
from ....pipeline.spec.manifest import FLOAT_GRAPH_FILE, GRAPH_FILE, PLAN_FILE, Manifest, PlanRecord
from ...checksums import sha256_of
from ...errors import ExportError, GraphError
from ...freeing import release_memory
from ...memory.gpu import CONTEXT_BYTES, scratch_bytes, weight_bytes
from ...memory.memory_plan import MemoryPlan
from ...memory.planning import revise
from ...memory.summary import gigabytes
from ...output.fingerprints import checksum, plan_fingerprint
from ...output.staging import Staging
from ...progress import graph_reporter
from ...tracing.timing import describe_int8_speed, time_graph
from .builder import build_plan, input_ranges
from .check import check_engine, open_reference


class EngineBuilder:
    """Builds and checks each graph's engine on this GPU, and lets PyTorch run a graph whose build fails.

    A pipeline of manifest format 1 has no memory plan and no PyTorch weights, so there a failure ends the build.
    """

    def __init__(self, manifest: Manifest, memory_plan: MemoryPlan | None, staging: Staging, report: Report) -> None:
        if memory_plan:
            manifest = memory_plan.applied_to(manifest)
        self._manifest, self._memory_plan, self._staging, self._report = manifest, memory_plan, staging, report
        compiled = [graph for graph, record in manifest.graphs.items() if record.engine != TORCH]
        # All the compiled graphs have the same engine.
        self._engine = manifest.graphs[compiled[0]].engine if compiled else TORCH
        self._trt, version = None, self._engine
        if self._engine == TENSORRT:
            self._trt = require_tensorrt()
            version = tensorrt_version(self._trt)
        self._built_by = (version, gpus.find_gpus().devices[0].kind)
        # A checksum that identifies each graph's build, from its profiles before any failure changes the memory plan.
        self._attempts = {
            graph: checksum([plan_fingerprint(graph, self._manifest), self._built_by]) for graph in compiled
        }
        # Each graph that is ready, with the fingerprint of its plan.
        self._ready: set[tuple[str, str]] = set()
        # This is used only to ask whether the GPU still works, so it is opened before anything can cause a fault.
        self._device = open_device("cuda:0") if compiled else Device()

    def build(self) -> Manifest:
        """Returns the manifest once every graph is ready or has fallen back to PyTorch."""
        self._apply_earlier_failures()
        # A failure changes the memory plan, and so perhaps the profiles of graphs that were ready.
        while graph := self._next_graph():
            try:
                self._make_ready(graph)
                self._ready.add((graph, plan_fingerprint(graph, self._manifest)))
                continue
            except GraphError as failure:
                if not self._memory_plan:
                    raise
                reason = failure.problem
            # This is outside the `except`, where the traceback would keep the failed engine in memory.
            self._recover(graph, reason)
        if self._memory_plan:
            return self._memory_plan.applied_to(self._manifest)
        return self._manifest

    def _apply_earlier_failures(self) -> None:
        """Gives PyTorch the graphs whose same build has already failed on this machine."""
        for graph, attempt in self._attempts.items():
            if self._memory_plan and (earlier := self._staging.failed_build(graph, attempt)):
                self._reporter(graph)("its build failed here before; `ops build --retry` tries again")
                self._fall_back(graph, str(earlier.fallback_reason))

    def _next_graph(self) -> str | None:
        """Takes over the TensorRT plans that can be reused, and returns a graph that is not ready yet."""
        self._manifest = with_reusable_plans(self._manifest, self._staging, self._built_by)
        for graph, record in self._manifest.graphs.items():
            if record.engine != TORCH and (graph, plan_fingerprint(graph, self._manifest)) not in self._ready:
                return graph
        return None

    def _make_ready(self, graph: str) -> None:
        """Builds the graph's engine if it needs one, and checks it. Raises GraphError if either fails."""
        report, folder, start = self._reporter(graph), self._staging.model_folder(graph), time.monotonic()
        if self._engine == ONNXRUNTIME:
            # It compiles nothing, but its graphs get the same check.
            with self._on_gpu(graph, ONNXRUNTIME) as device:
                error = self._check(graph, open_on_gpu(ONNXRUNTIME, graph, folder, self._manifest, device), device)
            report(f"checked on the GPU, error {error:.0e}")
        elif graph in self._manifest.plans:
            report("engine up to date")
        else:
            version, gpu = self._built_by
            report(f"building for {gpu} with TensorRT {version}")
            self._compile(graph, folder / GRAPH_FILE, folder / PLAN_FILE)
            report("checking the engine")
            with self._on_gpu(graph, TENSORRT) as device:
                record = self._check_plan(graph, device)
            self._staging.keep_plan(graph, record)
            self._manifest.plans[graph] = record
            if (folder / FLOAT_GRAPH_FILE).exists():
                self._time_int8(graph)
            report(f"engine done in {time.monotonic() - start:.0f} s, error {record.error:.0e}")

    def _compile(self, graph: str, onnx_file: Path, plan_file: Path, profiles: slice = slice(None)) -> None:
        # The cache lies outside the staging folder, so that what a failed build measured is not lost.
        timing_cache = self._staging.repository / f".timing-cache-{checksum(' '.join(self._built_by))[:12]}"
        ranges = input_ranges(graph, self._manifest)[profiles]
        workspace = self._memory_plan.scratch_allowed if self._memory_plan else None
        release_memory()
        build_plan(self._trt, onnx_file, ranges, plan_file, timing_cache, self._reporter(graph), workspace)

    def _check_plan(self, graph: str, device: Device) -> PlanRecord:
        """Checks a new TensorRT plan's memory and accuracy, and returns its record."""
        folder = self._staging.model_folder(graph)
        engine: Any = open_on_gpu(TENSORRT, graph, folder, self._manifest, device)
        scratch_sizes = engine.binder.scratch_sizes
        if self._memory_plan and max(scratch_sizes) > self._memory_plan.scratch_allowed:
            raise GraphError(
                f"TensorRT's {graph} needs {gigabytes(max(scratch_sizes))} of scratch memory, and there is room for "
                f"{gigabytes(self._memory_plan.scratch_allowed)}",
                "export with a smaller --max-size",
            )
        return PlanRecord(
            fingerprint=plan_fingerprint(graph, self._manifest),
            tensorrt=self._built_by[0],
            gpu=self._built_by[1],
            size=(folder / PLAN_FILE).stat().st_size,
            sha256=sha256_of(folder / PLAN_FILE),
            scratch_sizes=scratch_sizes,
            error=self._check(graph, engine, device),
        )

    def _check(self, graph: str, engine: Any, device: Device) -> float:
        reference = open_reference(graph, self._manifest, self._staging.folder)
        return check_engine(graph, engine, reference, self._manifest, device)

    def _time_int8(self, graph: str) -> None:
        """Builds the float UNet too, to tell the user whether int8 is faster. A failure here only loses that report."""
        report, folder, manifest = self._reporter(graph), self._staging.model_folder(graph), self._manifest
        report("building the float UNet too, to time int8 against it")
        try:
            with TemporaryDirectory(dir=self._staging.folder) as twin:
                Path(twin, PLAN_FILE).parent.mkdir()
                self._compile(graph, folder / FLOAT_GRAPH_FILE, Path(twin, PLAN_FILE), profiles=slice(1))
                seconds = []
                for each in (folder, Path(twin)):
                    with self._on_gpu(graph, TENSORRT) as device:
                        engine = open_on_gpu(TENSORRT, graph, each, manifest, device)
                        usual = manifest.profiles[graph][0].opt_shape
                        seconds.append(time_graph(engine, graph, manifest.architecture, usual, device))
                        del engine
            report(describe_int8_speed(seconds[0], seconds[1], "fp16"))
        except GraphError as failure:
            report(f"int8 could not be timed. {failure.problem}")

    def _recover(self, graph: str, reason: str) -> None:
        """Handles a failed build by falling back to PyTorch, unless the GPU was just too full to try."""
        assert self._memory_plan
        has_faulted, sizes, setup = self._device.has_faulted(), self._memory_plan.sizes, self._memory_plan.setup
        if not has_faulted:
            release_memory()
            need, free = weight_bytes(sizes, setup, graph) + scratch_bytes(sizes, setup, graph), gpus.free_memory(0)
            # Another process holds memory that we counted on, as a server of the old pipeline does.
            if free < min(need + CONTEXT_BYTES, self._memory_plan.budget.available_bytes - CONTEXT_BYTES):
                raise ExportError(
                    f"{reason}. The GPU has only {gigabytes(free)} free; stop what else uses it, or if that is a "
                    "server, run `ops deploy unload`"
                )
        self._fall_back(graph, reason)
        if not has_faulted:
            with self._on_gpu(graph, TORCH) as device:
                module = StoredModules(self._manifest, self._staging.folder, device).load(graph)
                self._check(graph, on_device(TorchEngine(module), graph, self._manifest, device), device)
                del module
        self._staging.keep_failure(graph, self._manifest.graphs[graph])
        if has_faulted:
            raise ExportError(f"{reason}, and this process can use the GPU no more; run the same command again")

    def _fall_back(self, graph: str, reason: str) -> None:
        """Gives the graph to PyTorch, and revises the memory plan for that."""
        assert self._memory_plan
        self._reporter(graph)(f"PyTorch will run it. {reason}")
        graphs = self._manifest.graphs
        graphs[graph] = replace(graphs[graph], fallback_reason=reason, failed_build=self._attempts.get(graph))
        revised = self._memory_plan.with_constraints(on_torch=self._memory_plan.constraints.on_torch | {graph})
        self._memory_plan = revise(self._memory_plan, revised, f"PyTorch runs the {graph}", self._report)
        self._manifest = self._memory_plan.applied_to(self._manifest)

    @contextmanager
    def _on_gpu(self, graph: str, engine: str) -> Iterator[Device]:
        """Opens the GPU to run one graph, and turns a failure to run it into a GraphError.

        Each use gets a new `Device`, since a device keeps its scratch memory.
        """
        release_memory()
        device = open_device("cuda:0")
        try:
            yield device
        except (ServerError, RuntimeError, MemoryError) as error:
            cause = " ".join(str(error).split())[:200]
            raise GraphError(
                f"{ENGINE_TITLES[engine]} could not run the {graph} ({cause})", "try another --engine"
            ) from error

    def _reporter(self, graph: str) -> Report:
        return graph_reporter(graph, self._manifest, self._report)


def with_reusable_plans(manifest: Manifest, staging: Staging, built_by: tuple[str, str] | None = None) -> Manifest:
    """Returns the manifest with only the TensorRT plans that match its graphs and profiles as they are now.

    It also deletes the others from `staging`, and links in any matching ones that the repository holds.
    """
    plans = {}
    for graph in manifest.compiled_graphs:
        plan, fingerprint = manifest.plans.get(graph), plan_fingerprint(graph, manifest)
        needs_plan = manifest.graphs[graph].engine == TENSORRT
        if not (plan and needs_plan and plan.fingerprint == fingerprint):
            (staging.model_folder(graph) / PLAN_FILE).unlink(missing_ok=True)
            plan = staging.reuse_plan(graph, fingerprint, built_by) if needs_plan else None
        if plan:
            plans[graph] = plan
    return replace(manifest, plans=plans)
