"""Takes one model from PyTorch to checked ONNX graphs that suit the target."""

import shutil
import time
from pathlib import Path
from typing import NamedTuple

from ...client.reporting import Report
from ...pipeline.engines import TORCH, Engine
from ...pipeline.engines.opening import open_on_cpu
from ...pipeline.models.architecture import Architecture
from ...pipeline.models.sd import CACHED_UNETS
from ...pipeline.spec.manifest import (
    CPU_GRAPH_FILE,
    FLOAT_GRAPH_FILE,
    FUSED_GRAPH_FILE,
    GRAPH_FILE,
    GRAPH_FOLDER,
    GraphRecord,
    Manifest,
    model_name,
)
from ..errors import GraphError
from ..freeing import release_memory
from ..output.staging import describe_files
from ..passes.deep_cache import add_features_output, cut_cached_transformer, cut_cached_unet
from ..passes.editing import read_graph, write_copy, write_graph
from ..passes.lora_inputs import add_lora_inputs
from ..passes.without_bf16 import write_without_bf16
from ..progress import graph_reporter
from ..settings import ExportSettings
from ..sources.source import Source
from .checking_engine import CheckingEngine
from .int8 import quantize_unet
from .onnx_files import Reference, check_graph, compute_references, write_onnx
from .precision import load_in_safe_precision, precision_of
from .timing import describe_int8_speed, time_graph


def graphs_from(traced: str, architecture: Architecture) -> tuple[str, ...]:
    """Returns the graphs that one trace makes. A denoiser's trace also makes its cached variant."""
    if traced in architecture.cached_variant_of:
        return traced, architecture.cached_variant_of[traced]
    return (traced,)


class _Trace(NamedTuple):
    """What is known of a graph once its ONNX file is written."""

    # The inputs and outputs that the file is checked against.
    references: list[Reference]
    precision: str
    # For int8: the precision of the UNet that it was made from, and the time of one call to that, if it was timed.
    float_precision: str = ""
    float_seconds: float | None = None


class GraphWriter:
    """Traces graphs into the staging folder, adapts them to the target, and checks them against PyTorch."""

    def __init__(
        self, source: Source, manifest: Manifest, settings: ExportSettings, staging: Path, report: Report
    ) -> None:
        self._source, self._manifest, self._settings = source, manifest, settings
        self._staging, self._report = staging, report

    def write(self, traced: str, fingerprint: str) -> dict[str, GraphRecord]:
        """Writes the graphs that come from tracing `traced`, and returns their records."""
        start, report = time.monotonic(), self._reporter(traced)
        architecture = self._manifest.architecture
        precision = precision_of(traced, architecture, self._settings)
        if precision == "int8":
            trace = self._trace_in_int8(traced, report)
        else:
            trace = self._trace(traced, precision, self._folder(traced), report)
        if cached := architecture.cached_variant_of.get(traced):
            path = self._folder(traced) / GRAPH_FILE
            cut = cut_cached_unet if traced in CACHED_UNETS else cut_cached_transformer
            write_copy(cut(read_graph(path)), path.parent, self._folder(cached) / GRAPH_FILE)

        records = {}
        for graph in graphs_from(traced, architecture):
            try:
                records[graph] = self._finish(graph, trace, fingerprint, start)
                start = time.monotonic()
            except GraphError as failure:
                # Only a GPU's pipeline stores the weights that PyTorch needs, and they aren't int8.
                if not self._settings.target.on_gpu or trace.precision == "int8":
                    raise
                self._reporter(graph)(f"PyTorch will run it. {failure.problem}")
                shutil.rmtree(self._folder(graph))
                records[graph] = GraphRecord(fingerprint, 0, {}, trace.precision, TORCH, failure.problem)
        return records

    def _finish(self, graph: str, trace: _Trace, fingerprint: str, start: float) -> GraphRecord:
        """Adapts and checks a traced graph, reports how it did, and returns its record."""
        report, folder = self._reporter(graph), self._folder(graph)
        engine, running, error = self._adapt_and_check(graph, folder, trace.references, trace.precision, report)
        if trace.float_seconds and graph == "unet":
            seconds = time_graph(running, graph, self._manifest.architecture)
            report(describe_int8_speed(seconds, trace.float_seconds, trace.float_precision))
        del running
        record = GraphRecord(fingerprint, error, describe_files(folder / GRAPH_FOLDER), trace.precision, engine)
        amount = f"{error:.0e}"
        if trace.precision == "int8":
            amount = f"{error:.1%} on a picture's steps"
        report(f"done in {time.monotonic() - start:.0f} s, error {amount}")
        return record

    def _trace_in_int8(self, traced: str, report: Report) -> _Trace:
        """Traces the UNet in the target's usual precision, and quantises that."""
        folder = self._staging / "float"
        in_float = self._trace(traced, self._settings.target.precisions[0], folder, report)
        held_out = quantize_unet(self._staging, self._manifest, folder, report)
        float_seconds = self._finish_float_unet(folder, in_float.references, in_float.precision, report)
        return _Trace(held_out, "int8", in_float.precision, float_seconds)

    def _reporter(self, graph: str) -> Report:
        return graph_reporter(graph, self._manifest, self._report)

    def _folder(self, graph: str) -> Path:
        return self._staging / model_name(self._manifest.name, graph)

    def _trace(self, graph: str, precision: str, folder: Path, report: Report) -> _Trace:
        """Writes the graph's ONNX file into `folder`, in this precision unless the model would overflow in it."""
        module, precision = load_in_safe_precision(graph, self._source, self._manifest.architecture, precision, report)
        references = compute_references(module)
        report("writing ONNX")
        if precision == "fp16":
            # Converting the ONNX file afterwards instead gives three times the error.
            module = module.half()
        write_onnx(module, folder / GRAPH_FILE)
        # Free PyTorch's weights before an engine loads its own.
        del module
        release_memory()
        model, architecture = read_graph(folder / GRAPH_FILE), self._manifest.architecture
        if graph in CACHED_UNETS:
            add_features_output(model)
        if architecture.loras:
            add_lora_inputs(model, architecture.loras, architecture.lora_inputs(graph))
        write_graph(model, folder / GRAPH_FILE)
        return _Trace(references, precision)

    def _adapt_and_check(
        self, graph: str, folder: Path, references: list[Reference], precision: str, report: Report
    ) -> tuple[str, Engine, float]:
        """Adapts a graph to the target and checks it.

        Returns its engine's name, the graph on the CPU, and its error.
        """
        settings = self._settings
        engine = settings.target.adapt_graph(
            graph, folder, settings.engine, precision, self._manifest.architecture, report
        )
        report("measuring the error" if precision == "int8" else "checking against PyTorch")
        is_cached = graph in self._manifest.architecture.cached_variant_of.values()
        running: Engine
        if not settings.target.on_gpu:
            running = open_on_cpu(engine, graph, folder, precision)
            return engine, running, check_graph(graph, running, references, precision, is_cached)
        errors = []
        for path in filter(Path.exists, (folder / GRAPH_FILE, folder / FUSED_GRAPH_FILE)):
            if precision == "bf16":
                # The last one stays, for `--allow-cpu`.
                write_without_bf16(path, folder / CPU_GRAPH_FILE)
                path = folder / CPU_GRAPH_FILE
            running = CheckingEngine(path)
            # Both are computed in fp32 here, so bf16 is held to the closer tolerance of fp16.
            errors.append(check_graph(graph, running, references, precision.replace("bf", "fp"), is_cached))
        return engine, running, max(errors)

    def _finish_float_unet(
        self, folder: Path, references: list[Reference], precision: str, report: Report
    ) -> float | None:
        """Checks the float UNet that int8 was made from, and deletes its folder.

        It returns the seconds of one call. On a target with a build it keeps a copy for the build to time, and returns
        None.
        """
        _, running, _ = self._adapt_and_check("unet", folder, references, precision, report)
        seconds = None
        if self._settings.target.has_build:
            write_copy(read_graph(folder / GRAPH_FILE), folder / GRAPH_FOLDER, self._folder("unet") / FLOAT_GRAPH_FILE)
        else:
            seconds = time_graph(running, "unet", self._manifest.architecture)
        shutil.rmtree(folder)
        return seconds
