"""Takes one model from PyTorch to checked graphs that suit the target. A UNet makes two."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from ...client.reporting import Report
from ...pipeline.engines import TORCH, Engine
from ...pipeline.engines.opening import open_on_cpu
from ...pipeline.models.sd import CACHED_UNETS
from ...pipeline.spec.manifest import (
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
from ..passes.deep_cache import add_features_output, cut_cached_unet
from ..passes.editing import read_graph, write_copy, write_graph
from ..progress import graph_reporter
from ..settings import ExportSettings
from ..sources.source import Source
from .checking_engine import CheckingEngine
from .int8 import quantize_unet
from .onnx_files import Reference, check_graph, compute_references, write_onnx
from .precision import load_in_safe_precision, precision_of
from .timing import describe_int8_speed, time_graph


def graphs_from(model: str) -> tuple[str, ...]:
    return (model, CACHED_UNETS[model]) if model in CACHED_UNETS else (model,)


class GraphWriter:
    def __init__(
        self, source: Source, manifest: Manifest, settings: ExportSettings, staging: Path, report: Report
    ) -> None:
        self._source, self._manifest, self._settings = source, manifest, settings
        self._staging, self._report = staging, report

    def write(self, model: str, fingerprint: str) -> Iterator[tuple[str, GraphRecord]]:
        start, report = time.monotonic(), graph_reporter(model, self._manifest, self._report)
        wanted = precision_of(model, self._settings)
        precision = self._settings.target.precisions[0] if wanted == "int8" else wanted
        folder = self._staging / "float" if wanted == "int8" else self._folder(model)
        references, precision = self._trace(model, precision, folder, report)
        float_seconds = None
        if wanted == "int8":
            held_out = quantize_unet(self._staging, self._manifest, folder, report)
            float_seconds = self._finish_float_unet(folder, references, precision, report)
            references, float_precision, precision = held_out, precision, wanted
        if model in CACHED_UNETS:
            path = self._folder(model) / GRAPH_FILE
            write_copy(cut_cached_unet(read_graph(path)), path.parent, self._folder(CACHED_UNETS[model]) / GRAPH_FILE)

        for graph in graphs_from(model):
            report, folder = graph_reporter(graph, self._manifest, self._report), self._folder(graph)
            try:
                engine, running, error = self._adapt_and_check(graph, folder, references, precision, report)
            except GraphError as failure:
                # Only a GPU's pipeline stores the weights that PyTorch needs, and they aren't int8.
                if not self._settings.target.on_gpu or precision == "int8":
                    raise
                report(f"PyTorch will run it. {failure.problem}")
                shutil.rmtree(folder)
                yield graph, GraphRecord(fingerprint, 0, {}, precision, TORCH, failure.problem)
                continue
            if float_seconds and graph == "unet":
                seconds = time_graph(running, graph, self._manifest.architecture)
                report(describe_int8_speed(seconds, float_seconds, float_precision))
            del running
            yield graph, GraphRecord(fingerprint, error, describe_files(folder / GRAPH_FOLDER), precision, engine)
            amount = f"{error:.1%} on a picture's steps" if precision == "int8" else f"{error:.0e}"
            report(f"done in {time.monotonic() - start:.0f} s, error {amount}")
            start = time.monotonic()

    def _folder(self, graph: str) -> Path:
        return self._staging / model_name(self._manifest.name, graph)

    def _trace(self, model: str, precision: str, folder: Path, report: Report) -> tuple[list[Reference], str]:
        """Returns what PyTorch gives, and the precision that the model can take."""
        graph, precision = load_in_safe_precision(model, self._source, self._manifest.architecture, precision, report)
        references = compute_references(graph)
        report("writing ONNX")
        # Converting the ONNX file afterwards instead gives three times the error.
        write_onnx(graph.half() if precision == "fp16" else graph, folder / GRAPH_FILE)
        # Let PyTorch's weights go before an engine loads its own.
        del graph
        release_memory()
        if model in CACHED_UNETS:
            traced = read_graph(folder / GRAPH_FILE)
            add_features_output(traced)
            write_graph(traced, folder / GRAPH_FILE)
        return references, precision

    def _adapt_and_check(
        self, graph: str, folder: Path, references: list[Reference], precision: str, report: Report
    ) -> tuple[str, Engine, float]:
        """Returns the engine's name, the graph loaded on the CPU, and its error."""
        settings = self._settings
        engine = settings.target.adapt_graph(
            graph, folder, settings.engine, precision, self._manifest.architecture, report
        )
        report("checking against PyTorch" if precision != "int8" else "measuring the error")
        running: Engine
        if settings.target.on_gpu:
            running = CheckingEngine(folder / GRAPH_FILE)
        else:
            running = open_on_cpu(engine, graph, folder, precision)
        error = check_graph(graph, running, references, precision)
        if (folder / FUSED_GRAPH_FILE).exists():
            del running
            running = CheckingEngine(folder / FUSED_GRAPH_FILE)
            error = max(error, check_graph(graph, running, references, precision))
        return engine, running, error

    def _finish_float_unet(
        self, folder: Path, references: list[Reference], precision: str, report: Report
    ) -> float | None:
        """Checks the UNet that int8 was made from. Returns its seconds, or keeps it for the build to time."""
        _, running, _ = self._adapt_and_check("unet", folder, references, precision, report)
        seconds = None
        if self._settings.target.has_build:
            write_copy(read_graph(folder / GRAPH_FILE), folder / GRAPH_FOLDER, self._folder("unet") / FLOAT_GRAPH_FILE)
        else:
            seconds = time_graph(running, "unet", self._manifest.architecture)
        shutil.rmtree(folder)
        return seconds
