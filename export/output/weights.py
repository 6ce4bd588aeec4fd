"""Stores a pipeline's PyTorch weights: for the PyTorch engine, and to check the other engines against."""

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
    """By component, each in the widest precision of the graphs that use it."""
    architecture, records = manifest.architecture, {}
    for component in source.components:
        users = [graph for graph in manifest.graphs if component in architecture.components_of(graph)]
        precision = "fp32" if any(manifest.graphs[graph].precision == "fp32" for graph in users) else "fp16"
        folder, fingerprint = (
            manifest.weights_folder(staging.folder, component),
            fingerprints.of_weights(component, precision),
        )
        record = staging.reuse_weights(component, fingerprint, folder)
        if not record:
            report(f"Storing the {component}'s weights for PyTorch")
            release_memory()
            model = load_component(component, source, half=precision == "fp16" and users[0] in architecture.denoisers)
            if not all(weight.isfinite().all() for weight in model.parameters()):
                raise ExportError(f"The {component} holds NaN, so its weights are damaged; fetch them again")
            # It would hold the source's path.
            if hasattr(model, "register_to_config"):
                model.register_to_config(_name_or_path="")
            (model.half() if precision == "fp16" else model).save_pretrained(folder, max_shard_size=_LARGEST_FILE)
            del model
            record = WeightsRecord(fingerprint, precision, describe_files(folder))
            staging.keep_weights(component, record, folder)
        records[component] = record
    return records
