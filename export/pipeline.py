"""Exports one pipeline into a repository."""

import gc
import hashlib
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..client.errors import SdtritonError
from ..runtime.manifest import (
    GRAPH_FILE,
    GRAPH_FOLDER,
    TOKENIZER_FILE,
    Architecture,
    Defaults,
    GraphRecord,
    Manifest,
    NewerFormatError,
    RepositoryError,
    model_name,
)
from .configs import write_models
from .describe import choose_limits, describe_architecture, describe_scheduler, load_tokenizer
from .errors import ExportError
from .graphs import GRAPH_CLASSES
from .onnx_files import RECIPE_VERSION, check_onnx, compute_references, write_onnx
from .repository import pipeline_names, replacing_pipeline
from .source import Source, sha256_of

Report = Callable[[str], None]

_LIBRARIES = ("sdtriton", "torch", "diffusers", "transformers", "onnxscript", "onnxruntime")


def export_pipeline(
    source: Source, repository: Path, name: str, max_size: tuple[int, int] | None, max_batch: int, report: Report
) -> Manifest:
    try:
        with replacing_pipeline(repository, name) as staging:
            exported = _exported_pipelines(repository, name)
            tokenizer = load_tokenizer(source)
            architecture = describe_architecture(source, tokenizer)
            scheduler_class, scheduler_config = describe_scheduler(source)
            manifest = Manifest(
                name=name,
                source=source.label,
                target="cpu",
                precision="fp32",
                architecture=architecture,
                defaults=Defaults(),
                limits=choose_limits(architecture, max_size, max_batch),
                scheduler_class=scheduler_class,
                scheduler_config=scheduler_config,
                graphs={},
                versions={library: version(library) for library in _LIBRARIES},
            )
            digest = cache(source.digest)
            for number, (graph, graph_class) in enumerate(GRAPH_CLASSES.items(), 1):

                def say(news: str, label: str = f"[{number}/{len(GRAPH_CLASSES)}] {graph}") -> None:
                    report(f"{label}: {news}")

                recipe = f"{RECIPE_VERSION} cpu fp32 {graph} {architecture.text_length} {digest(graph_class.component)}"
                fingerprint = hashlib.sha256(recipe.encode()).hexdigest()
                folder = staging / model_name(name, graph)
                record = _reuse_graph(graph, fingerprint, repository, exported, folder)
                if record:
                    say("up to date")
                manifest.graphs[graph] = record or _build_graph(graph, fingerprint, source, architecture, folder, say)
            write_models(staging, manifest)
            tokenizer_file = staging / model_name(name, "prepare") / TOKENIZER_FILE
            tokenizer_file.write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
            manifest.write(staging)
    except SdtritonError:
        raise
    except Exception as error:  # torch, transformers, safetensors and the disk each have their own errors.
        raise _explain(error, source, repository) from error
    return manifest


def _exported_pipelines(repository: Path, replaced: str) -> list[Manifest]:
    manifests = []
    for name in pipeline_names(repository):
        try:
            manifests.append(Manifest.read(repository, name))
        except RepositoryError as error:
            # Export is the cure for a damaged pipeline, but must not overwrite what it is too old to read.
            if name == replaced and isinstance(error, NewerFormatError):
                raise
    return manifests


def _reuse_graph(
    graph: str, fingerprint: str, repository: Path, exported: list[Manifest], model_folder: Path
) -> GraphRecord | None:
    """Links the graph from any pipeline in the repository that holds it intact."""
    for manifest in exported:
        record, folder = manifest.graphs[graph], repository / model_name(manifest.name, graph) / GRAPH_FOLDER
        if record.fingerprint == fingerprint and _describe_files(folder) == record.files:
            shutil.copytree(folder, model_folder / GRAPH_FOLDER, copy_function=_link_or_copy)
            return record
    return None


def _build_graph(
    name: str, fingerprint: str, source: Source, architecture: Architecture, model_folder: Path, say: Report
) -> GraphRecord:
    start = time.monotonic()
    say("loading")
    graph = GRAPH_CLASSES[name](source, architecture)
    references = compute_references(graph)
    say("writing ONNX")
    write_onnx(graph, model_folder / GRAPH_FILE)
    # Let PyTorch's weights go before ONNX Runtime loads its own.
    del graph
    gc.collect()
    say("checking against PyTorch")
    error = check_onnx(name, model_folder / GRAPH_FILE, references)
    record = GraphRecord(fingerprint, error, _describe_files(model_folder / GRAPH_FOLDER))
    say(f"done in {time.monotonic() - start:.0f} s, error {error:.0e}")
    return record


def _describe_files(folder: Path) -> dict[str, dict[str, Any]]:
    return {path.name: {"size": path.stat().st_size, "sha256": sha256_of(path)} for path in sorted(folder.glob("*"))}


def _link_or_copy(source: str, destination: str) -> None:
    with suppress(OSError):
        return os.link(source, destination)
    shutil.copyfile(source, destination)


def _explain(error: Exception, source: Source, repository: Path) -> ExportError:
    cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
    # numpy reports a full disk as "N requested and M written", with no errno.
    if isinstance(error, OSError) and (error.errno or "written" in cause):
        return ExportError(f"Could not export to {repository} ({cause}); check its disk's free space and permissions")
    return ExportError(f"Could not export {source.label} ({cause}); check that it loads in diffusers")
