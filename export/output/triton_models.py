"""Writes the Triton models of an exported pipeline, with the changes that its target needs."""

from pathlib import Path

from ...model_repository.configs import (
    ensemble_config,
    graph_config,
    stage_config,
    write_config,
    write_ensemble,
    write_model,
)
from ...pipeline.spec.manifest import API_MODELS, STAGES, Manifest
from ..target import Target

# For `tritonserver --model-config-name=embedded`, on a Triton that has only the Python backend.
_EMBEDDED_CONFIG = "configs/embedded.pbtxt"


def write_models(repository: Path, manifest: Manifest, target: Target) -> None:
    """Writes every config and model.py of the pipeline, as stock Triton serves it."""
    for model in (*STAGES, *API_MODELS):
        config = stage_config(model, manifest)
        target.configure_stage(config)
        write_model(repository, model, config)
    for graph in manifest.compiled_graphs:
        config = graph_config(graph, manifest)
        target.configure_graph(graph, config, manifest)
        write_model(repository, graph, config)
        config.backend = "python"
        # Triton refuses these on any backend but TensorRT's.
        del config.instance_group[0].profile[:]
        write_config(config, repository / config.name / _EMBEDDED_CONFIG)
    write_ensemble(repository, ensemble_config(manifest, runs_on=manifest.target))
