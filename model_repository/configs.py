"""Fills in the `config.pbtxt` templates for one pipeline, and writes its Triton models."""

import json
import shutil
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton

from ..client.fields import DESCRIPTION_PARAMETER, FIELDS
from ..pipeline.models.architecture import Architecture
from ..pipeline.spec.capacity import max_batch_size
from ..pipeline.spec.graph_inputs import dtype_of, input_shapes, largest_input_shapes, output_shapes
from ..pipeline.spec.manifest import Manifest, model_name
from ..pipeline.spec.profiles import Shape
from . import TEMPLATES
from .description import describe_for_clients

_TYPES = {"BYTES": triton.TYPE_STRING, "INT64": triton.TYPE_INT64, "FP32": triton.TYPE_FP32}
_FLOAT_TYPES = {"float16": triton.TYPE_FP16, "float32": triton.TYPE_FP32}
# On a CPU, ONNX Runtime compiles nothing per size, so a small image warms it as well as a large one.
_WARM_UP_SHAPE = Shape(batch_size=1, latent_height=16, latent_width=16, text_chunks=1)


def write_model(repository: Path, template: str, config: triton.ModelConfig) -> None:
    """Writes one model's folder: its config, and the template's `model.py`."""
    folder = repository / config.name
    (folder / "1").mkdir(parents=True, exist_ok=True)
    # A new file, since the old may be a link to the one that is being served.
    (folder / "1/model.py").unlink(missing_ok=True)
    shutil.copyfile(TEMPLATES / template / "1/model.py", folder / "1/model.py")
    write_config(config, folder / "config.pbtxt")


def write_ensemble(repository: Path, config: triton.ModelConfig) -> None:
    write_config(config, repository / config.name / "config.pbtxt")
    # Triton wants a version folder even here, and many ways of copying drop an empty one.
    (repository / config.name / "1").mkdir(exist_ok=True)
    (repository / config.name / "1/.keep").touch()


def stage_config(part: str, manifest: Manifest) -> triton.ModelConfig:
    """Returns the config of a stage, or of `jobs` or `stream`."""
    config = _template(part, model_name(manifest.name, part))
    if part in ("prepare", "stream"):
        _add_request_inputs(config)
    return config


def warm_up_at(config: triton.ModelConfig, graph: str, shapes: list[Shape], architecture: Architecture) -> None:
    """Has stock Triton warm a graph up at these shapes."""
    del config.model_warmup[:]
    for number, shape in enumerate(shapes):
        warm_up = config.model_warmup.add(name=f"shape-{number}", batch_size=shape.batch_size)
        dims = input_shapes(graph, shape, architecture)
        for tensor in config.input:
            sample = warm_up.inputs[tensor.name]
            sample.data_type, sample.zero_data = tensor.data_type, True
            sample.dims[:] = dims[tensor.name][1:]


def _template(part: str, name: str) -> triton.ModelConfig:
    config = text_format.Parse((TEMPLATES / part / "config.pbtxt").read_text(), triton.ModelConfig())
    config.name = name
    return config


def write_config(config: triton.ModelConfig, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(text_format.MessageToString(config, use_short_repeated_primitives=True, as_utf8=False))


def _add_request_inputs(config: triton.ModelConfig) -> None:
    """Even the prompt is optional to Triton: whether it is needed can change with a reload, and `stream` stays."""
    for field in FIELDS.values():
        config.input.add(name=field.name, data_type=_TYPES[field.datatype], dims=[1], optional=True)


def ensemble_config(manifest: Manifest, runs_on: str, reload_id: str = "") -> triton.ModelConfig:
    """Returns the ensemble's config, with the description that clients read. `runs_on` is the target serving it."""
    config = _template("ensemble", manifest.name)
    _add_request_inputs(config)
    for step in config.ensemble_scheduling.step:
        step.model_name = model_name(manifest.name, step.model_name, reload_id)
    config.ensemble_scheduling.step[0].input_map.update({name: name for name in FIELDS})
    config.parameters[DESCRIPTION_PARAMETER].string_value = json.dumps(describe_for_clients(manifest, runs_on))
    return config


def graph_config(graph: str, manifest: Manifest) -> triton.ModelConfig:
    """Returns the config of a compiled graph, for stock Triton. An axis that differs between two shapes is dynamic."""
    config = _template(graph, model_name(manifest.name, graph))
    architecture = manifest.architecture
    declared = {tensor.name for tensor in config.input}
    for name in input_shapes(graph, _WARM_UP_SHAPE, architecture):
        if name not in declared:
            config.input.add(name=name, data_type=_FLOAT_TYPES[dtype_of(name, architecture)])
    for tensors, shapes_of, other_shapes_of in (
        (config.input, input_shapes, largest_input_shapes),
        (config.output, output_shapes, output_shapes),
    ):
        one = shapes_of(graph, _WARM_UP_SHAPE, architecture)
        other = other_shapes_of(graph, Shape(1, 8, 8, 2, 1), architecture)
        for tensor in list(tensors):
            if tensor.name in one:
                sides = zip(one[tensor.name][1:], other[tensor.name][1:], strict=True)
                tensor.dims[:] = [side if side == other_side else -1 for side, other_side in sides]
            else:
                tensors.remove(tensor)
    config.max_batch_size = max_batch_size(graph, manifest)
    warm_up_at(config, graph, [_WARM_UP_SHAPE], architecture)
    return config
