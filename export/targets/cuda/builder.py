"""Compiles one ONNX file into a TensorRT plan. TensorRT's calls fail by returning None or False."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from ....client.reporting import Report
from ....pipeline.spec.graph_inputs import input_shapes, largest_input_shapes
from ....pipeline.spec.manifest import Manifest
from ...errors import GraphError
from ...freeing import free_large_blocks_at_once

# For each input: its smallest, usual and largest shape.
InputRanges = dict[str, tuple[tuple[int, ...], ...]]
# TensorRT can warn of the same thing for each of a thousand layers.
_MOST_WARNINGS = 20


def input_ranges(graph: str, manifest: Manifest) -> list[InputRanges]:
    """Returns each of the graph's profiles as TensorRT takes it: a range of shapes for each input."""
    ranges = []
    for profile in manifest.profiles[graph]:
        shapes = [
            input_shapes(graph, profile.min_shape, manifest.architecture),
            largest_input_shapes(graph, profile.opt_shape, manifest.architecture),
            largest_input_shapes(graph, profile.max_shape, manifest.architecture),
        ]
        ranges.append({name: tuple(end[name] for end in shapes) for name in shapes[0]})
    return ranges


def build_plan(
    trt: Any,
    graph: Path,
    profiles: list[InputRanges],
    plan: Path,
    timing_cache: Path,
    report: Report,
    workspace: int | None = None,
    flags: Sequence[Any] = (),
) -> list[str]:
    """Compiles the ONNX file `graph` into the file `plan`, and returns the builder's log.

    `trt` is the TensorRT module, and `workspace` is the most scratch memory that the kernels may ask for.
    """
    errors: list[str] = []
    log: list[str] = []
    free_large_blocks_at_once()
    logger = _logger(trt, errors, log, report)
    builder = trt.Builder(logger)
    # The graph's own types hold, so what it computes in fp32 stays so. TensorRT 11 knows no other way.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(graph)):
        parser_errors = [parser.get_error(index).desc() for index in range(parser.num_errors)]
        raise _failure("read", graph, parser_errors + errors)

    config = builder.create_builder_config()
    for flag in flags:
        config.set_flag(flag)
    if workspace:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    for ranges in profiles:
        profile = builder.create_optimization_profile()
        try:
            for name, shapes in ranges.items():
                profile.set_shape(name, *shapes)
        except (RuntimeError, ValueError) as error:
            raise _failure("take a profile of", graph, [*errors, str(error)]) from error
        if config.add_optimization_profile(profile) < 0:
            raise _failure("take a profile of", graph, errors)
    # TensorRT requires the cache to outlive the build, so it is held here.
    _cache = _load_timing_cache(config, timing_cache)
    # A cache that was refused has logged an error, which is not the build's.
    errors.clear()

    if not _build_into(plan, trt, builder, network, config, report):
        raise _failure("build", graph, errors)
    _save_timing_cache(config, timing_cache)
    return log


def _failure(step: str, graph: Path, errors: list[str]) -> GraphError:
    """Makes the error for a step that failed, from TensorRT's messages."""
    cause = "it gave no reason"
    if errors:
        cause = " ".join(errors[0].split())[:400]
    fix = "try --engine torch"
    if any("memory" in error.lower() for error in errors):
        fix = "free the GPU's memory, or export with --vae-tile 512 or a smaller --max-size"
    return GraphError(f"TensorRT could not {step} {graph.parents[2].name} ({cause})", fix)


def _load_timing_cache(config: Any, path: Path) -> Any:
    """Gives the config the kernel timings of earlier builds, and returns that cache.

    TensorRT refuses a cache that is damaged or from another GPU, and then we start an empty one.
    """
    stored = path.read_bytes() if path.exists() else b""
    for content in (stored, b""):
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False):
            break
    return cache


def _save_timing_cache(config: Any, path: Path) -> None:
    cache = config.get_timing_cache()
    if cache is not None:
        unfinished = path.with_suffix(".partial")
        unfinished.write_bytes(cache.serialize())
        unfinished.replace(path)


def _logger(trt: Any, errors: list[str], log: list[str], report: Report) -> Any:
    """Returns a TensorRT logger that collects its messages in `errors` and `log`, and reports each warning once."""
    warnings: set[str] = set()

    class Logger(trt.ILogger):
        """TensorRT's logger. It is defined here, since its base class comes from `trt`."""

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.INFO):
                log.append(message)
            if int(severity) <= int(trt.ILogger.ERROR):
                errors.append(message)
            elif int(severity) == int(trt.ILogger.WARNING) and message not in warnings:
                warnings.add(message)
                if len(warnings) <= _MOST_WARNINGS:
                    report(f"TensorRT warns: {' '.join(message.split())}")
                elif len(warnings) == _MOST_WARNINGS + 1:
                    report("TensorRT has more warnings, which are not shown")

    return Logger()


def _build_into(plan: Path, trt: Any, builder: Any, network: Any, config: Any, report: Report) -> bool:
    """Builds the plan straight into its file, and returns whether that worked.

    A plan that is made in memory would be one more copy of the weights.
    """
    unfinished = plan.with_suffix(".partial")
    disk_errors: list[OSError] = []

    class Writer(trt.IStreamWriter):
        """The stream that TensorRT writes the plan to."""

        def write(self, data: bytes) -> int:
            # An exception can't pass through TensorRT.
            try:
                return file.write(data)
            except OSError as error:
                disk_errors.append(error)
                return -1

    try:
        with unfinished.open("wb") as file:
            writer = Writer()
            is_built = _interruptibly(
                lambda: builder.build_serialized_network_to_stream(network, config, writer), trt, config, report
            )
        if disk_errors:
            raise disk_errors[0]
        if is_built:
            unfinished.replace(plan)
        return is_built
    finally:
        unfinished.unlink(missing_ok=True)


def _interruptibly(work: Callable[[], bool], trt: Any, config: Any, report: Report) -> bool:
    """Runs a build in another thread, so that Ctrl-C can cancel it.

    A build is one call that takes minutes, during which Python would handle no signal.
    """

    class Monitor(trt.IProgressMonitor):
        """TensorRT asks this after each step whether to keep going."""

        keeps_going = True

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            pass

        def step_complete(self, phase: str, step: int) -> bool:
            return self.keeps_going

        def phase_finish(self, phase: str) -> None:
            pass

    config.progress_monitor = monitor = Monitor()
    start, may_start = time.monotonic(), threading.Event()

    def build() -> bool:
        # Interrupted while it starts this thread, the pool would not wait for it, and its objects would be freed.
        may_start.wait()
        return monitor.keeps_going and work()

    with ThreadPoolExecutor(1, "tensorrt") as pool:
        try:
            building = pool.submit(build)
            may_start.set()
            while not wait([building], 60).done:
                report(f"still building after {(time.monotonic() - start) / 60:.0f} min")
        finally:
            monitor.keeps_going = False
            may_start.set()
    return building.result()
