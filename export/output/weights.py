"""Stores a pipeline's PyTorch weights: for the PyTorch engine, and to check the other engines against."""

from pathlib import Path

from ...client.reporting import Report
from ...pipeline.engines import TORCH
from ...pipeline.engines.torch_engine import DTYPES
from ...pipeline.models.transformer import is_huge_component
from ...pipeline.spec.manifest import Manifest, WeightsRecord
from ..errors import ExportError
from ..freeing import release_memory
from ..memory.sizes import ModelSizes
from ..sources.source import Source
from ..sources.transformer_loading import is_stored_in_fp16
from ..tracing.graphs import load_component
from .fingerprints import Fingerprints
from .staging import Staging, describe_files

# A file is put together in memory before it is written.
_LARGEST_FILE = "2GB"


def store_weights(
    source: Source, manifest: Manifest, sizes: ModelSizes, fingerprints: Fingerprints, staging: Staging, report: Report
) -> dict[str, WeightsRecord]:
    """Stores the components that PyTorch runs, or for a GPU all of them, and returns the records by component."""
    architecture, records = manifest.architecture, {}
    for component in source.components:
        graphs = [graph for graph in manifest.graphs if component in architecture.components_of(graph)]
        if not manifest.profiles and all(manifest.graphs[graph].engine != TORCH for graph in graphs):
            continue
        precision = _precision_for(component, {manifest.graphs[graph].precision for graph in graphs}, source, sizes)
        folder = manifest.weights_folder(staging.folder, component)
        fingerprint = fingerprints.of_weights(component, precision)
        record = staging.reuse_weights(component, fingerprint, folder)
        if not record:
            report(f"Storing the {component}'s weights for PyTorch")
            is_large = graphs[0] in architecture.denoisers or is_huge_component(architecture, component)
            _save_component(component, source, precision, precision if is_large else "fp32", folder)
            record = WeightsRecord(fingerprint, precision, describe_files(folder))
            staging.keep_weights(component, record, folder)
        records[component] = record
    return records


def _precision_for(component: str, computed_in: set[str], source: Source, sizes: ModelSizes) -> str:
    """Returns the precision to store a component in: the widest of the graphs that use it, if that is not too large."""
    if "fp32" not in computed_in:
        return "bf16" if "bf16" in computed_in else "fp16"
    if component not in sizes.too_large_for_fp32:
        return "fp32"
    # Whichever of the two loses nothing.
    return "fp16" if is_stored_in_fp16(source, component) else "bf16"


def _save_component(component: str, source: Source, precision: str, loaded_precision: str, folder: Path) -> None:
    release_memory()
    model = load_component(component, source, loaded_precision)
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise ExportError(f"The {component} holds NaN, so its weights are damaged; fetch them again")
    # The saved config would otherwise hold the source's path.
    if hasattr(model, "register_to_config"):
        model.register_to_config(_name_or_path="")
    if precision != loaded_precision:
        model = model.to(DTYPES[precision])
    model.save_pretrained(folder, max_shard_size=_LARGEST_FILE)
