"""Fills the templates in model_repository/ for one pipeline."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton

from ..client.fields import DESCRIPTION_PARAMETER, FIELDS, MAX_ROWS
from ..model_repository import TEMPLATES
from ..runtime.manifest import EMBEDDED_CONFIG, GRAPHS, STAGES, Manifest, model_name

_TYPES = {"BYTES": triton.TYPE_STRING, "INT64": triton.TYPE_INT64, "FP32": triton.TYPE_FP32}
# ONNX Runtime compiles nothing per size, so a small picture warms it as well as a large one.
_WARM_UP_SIDE = 128


def write_models(repository: Path, manifest: Manifest) -> None:
    """Every config and model.py of the pipeline."""
    for part in (*STAGES, *GRAPHS):
        config = _template(part, model_name(manifest.name, part))
        folder = repository / config.name
        (folder / "1").mkdir(parents=True, exist_ok=True)
        shutil.copyfile(TEMPLATES / part / "1/model.py", folder / "1/model.py")
        if part == "prepare":
            _add_request_inputs(config)
        if part in GRAPHS:
            _fit_graph(config, part, manifest)
        _write(config, folder / "config.pbtxt")
        if part in GRAPHS:
            config.backend = "python"
            _write(config, folder / "configs" / f"{EMBEDDED_CONFIG}.pbtxt")
    _write(_ensemble(manifest), repository / manifest.name / "config.pbtxt")
    # Triton wants a version folder even here, and many ways of copying drop an empty one.
    (repository / manifest.name / "1").mkdir()
    (repository / manifest.name / "1/.keep").touch()


def _template(part: str, name: str) -> triton.ModelConfig:
    config = text_format.Parse((TEMPLATES / part / "config.pbtxt").read_text(), triton.ModelConfig())
    config.name = name
    return config


def _write(config: triton.ModelConfig, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text_format.MessageToString(config, use_short_repeated_primitives=True, as_utf8=False))


def _add_request_inputs(config: triton.ModelConfig) -> None:
    for field in FIELDS.values():
        config.input.add(name=field.name, data_type=_TYPES[field.datatype], dims=[1], optional=field.name != "prompt")


def _ensemble(manifest: Manifest) -> triton.ModelConfig:
    config = _template("ensemble", manifest.name)
    _add_request_inputs(config)
    for step in config.ensemble_scheduling.step:
        step.model_name = model_name(manifest.name, step.model_name)
    config.ensemble_scheduling.step[0].input_map.update({name: name for name in FIELDS})
    architecture, limits = manifest.architecture, manifest.limits
    description = {
        "source": manifest.source,
        "target": manifest.target,
        "precision": manifest.precision,
        "native_size": [architecture.native_width, architecture.native_height],
        "max_size": [limits.max_width, limits.max_height],
        "max_batch": limits.max_batch,
        "default_scheduler_class": manifest.scheduler_class,
        "defaults": asdict(manifest.defaults),
    }
    config.parameters[DESCRIPTION_PARAMETER].string_value = json.dumps(description)
    return config


def _fit_graph(config: triton.ModelConfig, graph: str, manifest: Manifest) -> None:
    architecture, limits = manifest.architecture, manifest.limits
    latents = [architecture.latent_channels, -1, -1]
    dims = {
        "token_ids": [architecture.text_length],
        "sample": latents,
        "latents": latents,
        "text": [-1, architecture.text_width],
        "output": {
            "text_encoder": [architecture.text_length, architecture.text_width],
            "unet": latents,
            "vae_encoder": [2 * architecture.latent_channels, -1, -1],
            "vae_decoder": [3, -1, -1],
        }[graph],
    }
    for tensor in (*config.input, *config.output):
        tensor.dims[:] = dims.get(tensor.name, list(tensor.dims))

    if graph == "unet":
        config.max_batch_size = 2 * limits.max_batch
    elif graph != "text_encoder":
        # The batcher doesn't know sizes, so its batch must fit in memory at the largest.
        config.max_batch_size = min(MAX_ROWS, limits.max_call_area // limits.max_area)

    warm_up = config.model_warmup.add(name="small", batch_size=1)
    for tensor in config.input:
        side = {"pixels": _WARM_UP_SIDE, "text": architecture.text_length}.get(
            tensor.name, _WARM_UP_SIDE // architecture.vae_scale
        )
        sample = warm_up.inputs[tensor.name]
        sample.data_type, sample.zero_data = tensor.data_type, True
        sample.dims[:] = [side if dim == -1 else dim for dim in tensor.dims]
