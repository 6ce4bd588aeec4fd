"""Fills the templates in model_repository/ for one pipeline."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton

from ..client.fields import DESCRIPTION_PARAMETER, FIELDS
from ..model_repository import TEMPLATES
from ..pipeline.batches import graph_rows
from ..pipeline.models.architecture import GRAPHS, Architecture
from ..pipeline.spec.graph_inputs import input_shapes, output_shapes
from ..pipeline.spec.manifest import CPU_CONFIG, FRONTS, STAGES, Manifest, model_name
from ..pipeline.spec.profiles import Shape
from .target import STOCK_CONFIG, Target, config_path

_TYPES = {"BYTES": triton.TYPE_STRING, "INT64": triton.TYPE_INT64, "FP32": triton.TYPE_FP32}
# On a CPU, ONNX Runtime compiles nothing per size, so a small picture warms it as well as a large one.
_WARM_UP_SHAPE = Shape(rows=1, latent_height=16, latent_width=16, text_chunks=1)


def write_models(repository: Path, manifest: Manifest, target: Target) -> None:
    """Every config and model.py of the pipeline."""
    for part in (*STAGES, *FRONTS, *manifest.graphs):
        config = graph_config(part, manifest) if part in GRAPHS else _template(part, model_name(manifest.name, part))
        folder = repository / config.name
        (folder / "1").mkdir(parents=True, exist_ok=True)
        shutil.copyfile(TEMPLATES / part / "1/model.py", folder / "1/model.py")
        if part in ("prepare", "stream"):
            _add_request_inputs(config)
        for name, variant in target.configs(part, config, manifest).items():
            _write(variant, folder, name)
    write_ensemble(repository, manifest)


def write_ensemble(repository: Path, manifest: Manifest) -> None:
    """Once the stages are there."""
    _write(_ensemble(manifest, runs_on=manifest.target), repository / manifest.name, STOCK_CONFIG)
    if config_path(repository / model_name(manifest.name, "prepare"), CPU_CONFIG).exists():
        _write(_ensemble(manifest, runs_on="cpu"), repository / manifest.name, CPU_CONFIG)
    # Triton wants a version folder even here, and many ways of copying drop an empty one.
    (repository / manifest.name / "1").mkdir(exist_ok=True)
    (repository / manifest.name / "1/.keep").touch()


def warm_up_at(config: triton.ModelConfig, graph: str, shapes: list[Shape], architecture: Architecture) -> None:
    del config.model_warmup[:]
    for number, shape in enumerate(shapes):
        warm_up = config.model_warmup.add(name=f"shape-{number}", batch_size=shape.rows)
        dims = input_shapes(graph, shape, architecture)
        for tensor in config.input:
            sample = warm_up.inputs[tensor.name]
            sample.data_type, sample.zero_data = tensor.data_type, True
            sample.dims[:] = dims[tensor.name][1:]


def _template(part: str, name: str) -> triton.ModelConfig:
    config = text_format.Parse((TEMPLATES / part / "config.pbtxt").read_text(), triton.ModelConfig())
    config.name = name
    return config


def _write(config: triton.ModelConfig, model_folder: Path, name: str) -> None:
    path = config_path(model_folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text_format.MessageToString(config, use_short_repeated_primitives=True, as_utf8=False))


def _add_request_inputs(config: triton.ModelConfig) -> None:
    for field in FIELDS.values():
        config.input.add(name=field.name, data_type=_TYPES[field.datatype], dims=[1], optional=field.name != "prompt")


def _ensemble(manifest: Manifest, runs_on: str) -> triton.ModelConfig:
    config = _template("ensemble", manifest.name)
    _add_request_inputs(config)
    for step in config.ensemble_scheduling.step:
        step.model_name = model_name(manifest.name, step.model_name)
    config.ensemble_scheduling.step[0].input_map.update({name: name for name in FIELDS})
    architecture, limits = manifest.architecture, manifest.limits
    description = {
        "source": manifest.source,
        "family": manifest.family,
        "vae": manifest.vae,
        "adapters": manifest.adapters,
        "takes_control_image": architecture.has_controlnet,
        "safety_checker": bool(architecture.screen),
        "target": manifest.target,
        "runs_on": runs_on,
        "engine": manifest.engine if runs_on == manifest.target else "onnxruntime",
        "precision": manifest.precision,
        "native_size": [architecture.native_width, architecture.native_height],
        "max_size": [limits.max_width, limits.max_height],
        "max_batch": limits.max_batch,
        "vae_tile": limits.vae_tile,
        "default_scheduler_class": manifest.scheduler_class,
        "defaults": asdict(manifest.defaults),
    }
    config.parameters[DESCRIPTION_PARAMETER].string_value = json.dumps(description)
    return config


def graph_config(graph: str, manifest: Manifest) -> triton.ModelConfig:
    config = _template(graph, model_name(manifest.name, graph))
    architecture = manifest.architecture
    for tensors, shapes_of in ((config.input, input_shapes), (config.output, output_shapes)):
        one, other = (shapes_of(graph, shape, architecture) for shape in (_WARM_UP_SHAPE, Shape(1, 8, 8, 2)))
        for tensor in list(tensors):
            if tensor.name in one:
                sides = zip(one[tensor.name][1:], other[tensor.name][1:], strict=True)
                tensor.dims[:] = [side if side == other_side else -1 for side, other_side in sides]
            else:
                tensors.remove(tensor)
    config.max_batch_size = graph_rows(graph, manifest)
    warm_up_at(config, graph, [_WARM_UP_SHAPE], architecture)
    return config
