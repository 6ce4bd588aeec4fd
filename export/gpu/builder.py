"""Compiles one ONNX file into a TensorRT plan. TensorRT's calls fail by returning None or False."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from ..errors import ExportError
from ..target import Report

# For each input: its smallest, usual and largest shape.
InputRanges = dict[str, tuple[tuple[int, ...], ...]]


def build_plan(trt: Any, graph: Path, profiles: list[InputRanges], plan: Path, timing_cache: Path, say: Report) -> None:
    errors: list[str] = []

    def failure(step: str) -> ExportError:
        cause = " ".join(errors[0].split())[:400] if errors else "it gave no reason"
        cure = "try --engine onnxruntime"
        if any("memory" in error.lower() for error in errors):
            cure = "free the GPU's memory, or export with --vae-tile 512 or a smaller --max-size"
        return ExportError(f"TensorRT could not {step} {graph.parents[2].name} ({cause}); {cure}")

    logger = _error_collector(trt, errors)
    builder = trt.Builder(logger)
    # The graph's own types hold, so what it computes in fp32 stays so. TensorRT 11 knows no other way.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(graph)):
        errors[:0] = [parser.get_error(index).desc() for index in range(parser.num_errors)]
        raise failure("read")

    config = builder.create_builder_config()
    for ranges in profiles:
        profile = builder.create_optimization_profile()
        try:
            for name, shapes in ranges.items():
                profile.set_shape(name, *shapes)
        except (RuntimeError, ValueError) as error:
            errors.append(str(error))
            raise failure("take a profile of") from error
        if config.add_optimization_profile(profile) < 0:
            raise failure("take a profile of")
    # A cache that is damaged, or from another GPU, is refused. Then we start a new one.
    for stored in (timing_cache.read_bytes() if timing_cache.exists() else b"", b""):
        cache = config.create_timing_cache(stored)
        if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False):
            break
    errors.clear()

    serialized = _build_interruptibly(trt, builder, network, config, say)
    if serialized is None:
        raise failure("build")
    plan.write_bytes(serialized)
    cache = config.get_timing_cache()
    if cache is not None:
        unfinished = timing_cache.with_suffix(".partial")
        unfinished.write_bytes(cache.serialize())
        unfinished.replace(timing_cache)


def _error_collector(trt: Any, errors: list[str]) -> Any:
    class Collector(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                errors.append(message)

    return Collector()


def _build_interruptibly(trt: Any, builder: Any, network: Any, config: Any, say: Report) -> Any:
    """A build is one call that takes minutes, in which Python would hear no Ctrl-C."""

    class Monitor(trt.IProgressMonitor):
        wanted = True

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            pass

        def step_complete(self, phase: str, step: int) -> bool:
            return self.wanted

        def phase_finish(self, phase: str) -> None:
            pass

    config.progress_monitor = monitor = Monitor()
    start, may_start = time.monotonic(), threading.Event()

    def build() -> Any:
        # Interrupted while it starts this thread, the pool would not wait for it, and its objects would be freed.
        may_start.wait()
        return builder.build_serialized_network(network, config) if monitor.wanted else None

    with ThreadPoolExecutor(1, "tensorrt") as pool:
        try:
            building = pool.submit(build)
            may_start.set()
            while not wait([building], 60).done:
                say(f"still building after {(time.monotonic() - start) / 60:.0f} min")
        finally:
            monitor.wanted = False
            may_start.set()
    return building.result()
