"""Stores a pipeline's PyTorch weights: for the PyTorch engine, and to check the other engines against."""

from pathlib import Path

from ...client.reporting import Report
from ...pipeline.spec.manifest import Manifest, WeightsRecord
from ..errors import ExportError
from ..freeing import release_memory
from ..sources.source import Source
from ..tracing.graphs import load_component
from .fingerprints import Fingerprints
from .staging import Staging, describe_files

# A file is put together in memory before it is written.
_LARGEST_FILE = "2GB"


def store_weights(
    source: Source, manifest: Manifest, fingerprints: Fingerprints, staging: Staging, report: Report
) -> dict[str, WeightsRecord]:
    """Stores each component in the widest precision of the graphs that use it, and returns the records by component."""
    architecture, records = manifest.architecture, {}
    for component in source.components:
        graphs = [graph for graph in manifest.graphs if component in architecture.components_of(graph)]
        needs_fp32 = any(manifest.graphs[graph].precision == "fp32" for graph in graphs)
        precision = "fp32" if needs_fp32 else "fp16"
        folder = manifest.weights_folder(staging.folder, component)
        fingerprint = fingerprints.of_weights(component, precision)
        record = staging.reuse_weights(component, fingerprint, folder)
        if not record:
            report(f"Storing the {component}'s weights for PyTorch")
            load_in_fp16 = precision == "fp16" and graphs[0] in architecture.denoisers
            _save_component(component, source, precision, load_in_fp16, folder)
            record = WeightsRecord(fingerprint, precision, describe_files(folder))
            staging.keep_weights(component, record, folder)
        records[component] = record
    return records


def _save_component(component: str, source: Source, precision: str, load_in_fp16: bool, folder: Path) -> None:
    release_memory()
    model = load_component(component, source, half=load_in_fp16)
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise ExportError(f"The {component} holds NaN, so its weights are damaged; fetch them again")
    # The saved config would otherwise hold the source's path.
    if hasattr(model, "register_to_config"):
        model.register_to_config(_name_or_path="")
    if precision == "fp16":
        model = model.half()
    model.save_pretrained(folder, max_shard_size=_LARGEST_FILE)
