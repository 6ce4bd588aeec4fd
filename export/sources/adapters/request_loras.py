"""Reads a user's LoRA for `ops lora add`, into the factors that requests apply."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ....pipeline.loras.files import Factors
from ....pipeline.models.architecture import Architecture
from ...architectures import find_recipes
from ...errors import ExportError
from ..weight_files import read_shapes
from .lora import LoraFile
from .lora_files import find_lora_files
from .lora_layers import Layer, ModelLayers
from .lora_updates import down_factor, kind_of


def read_factors(path: Path, architecture: Architecture, label: str, allow_pickle: bool) -> dict[str, Factors]:
    """Returns the factors in a LoRA's file or folder, by layer. `label` names the pipeline in an error."""
    model, factors = _layers_in(architecture, label), {}
    for file in find_lora_files(path):
        read_shapes(file, allow_pickle)
        lora = LoraFile(file)
        if reason := _why_it_must_be_fused(lora, architecture):
            raise ExportError(
                f"{file.name} {reason}, so it can't be applied per request; "
                f"fuse it into a pipeline of its own with `ops export --name NAME --lora {path}`"
            )
        for component, updates in lora.place_in(model).items():
            for update in updates:
                layer, tensors, scale, _ = update
                down, up = _to_array(down_factor(tensors)), _to_array(update.own_rows(tensors["up"]))
                if not all(np.isfinite(each).all() for each in (down, up, scale)):
                    raise ExportError(f"{file.name} holds NaN or infinity in {layer}, so it is damaged; get it again")
                factors[f"{component}.{layer}"] = Factors(down, up, scale)
    if not factors:
        raise ExportError(f"{path.name} changes no layer that {label} uses; check that it is the right file")
    return factors


def _layers_in(architecture: Architecture, label: str) -> ModelLayers:
    assert architecture.loras
    by_component: dict[str, list[Layer]] = {}
    for full_name, layer in architecture.loras.layers.items():
        component, _, name = full_name.partition(".")
        by_component.setdefault(component, []).append(Layer(name, layer.weight_shape))
    return ModelLayers(label, by_component, find_recipes().get(architecture.kind))


def _why_it_must_be_fused(lora: LoraFile, architecture: Architecture) -> str | None:
    """A graph's inputs can add only `up @ down` to a weight. Returns what else the LoRA does, if anything."""
    for roles in (roles for by_layer in lora.by_component.values() for roles in by_layer.values()):
        if (kind := kind_of(roles)) in ("LoHa", "LoKr"):
            return f"is a {kind}"
        if "magnitude" in roles:
            return "is a DoRA"
        if roles.keys() & {"up_bias", "bias_difference", "weight_difference"}:
            return "changes biases or whole weights too"
    for encoder in architecture.components_of("text_encoder"):
        if encoder in lora.by_component and not architecture.lora_input_for(encoder, ""):
            return "changes T5 or Qwen too"
    if lora.has_embeddings:
        return "has textual inversions bundled in it"
    return None


def _to_array(factor: Tensor) -> np.ndarray:
    """Flattens a factor to a matrix. fp16 stays as it is, and so takes no more disk than in the user's file."""
    if factor.dtype != torch.float16:
        factor = factor.float()
    return factor.flatten(1).contiguous().numpy()
