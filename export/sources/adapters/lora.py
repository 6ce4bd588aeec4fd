"""Reads LoRAs as kohya, diffusers, PEFT, ComfyUI and OneTrainer save them, and adds them to a model's weights.

diffusers' own loader needs the whole pipeline in memory, and passes over layers that it can't place.
"""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...errors import ExportError
from ..source import Source
from ..weight_files import read_tensors
from .embeddings import BUNDLE_PREFIX
from .lora_layers import flat_name, layers_of
from .peft_configs import PEFT_PREFIX, PeftConfig, read_peft_config

# What a tensor is to its layer, by the end of its name.
_ROLES = {
    "down": r"[._]lora(_linear_layer)?[._](down|A)(\.default)?\.weight",
    "up": r"[._]lora(_linear_layer)?[._](up|B)(\.default)?\.weight",
    "up_bias": r"\.lora_B(\.default)?\.bias",
    "alpha": r"\.alpha",
    "magnitude": r"\.(dora_scale|lora_magnitude_vector(\.default)?(\.weight)?)",
    # ComfyUI stores whole differences for what is too small to split in two.
    "weight_difference": r"\.diff",
    "bias_difference": r"\.diff_b",
}
_PREFIXES = {
    "text_encoder_2": ("lora_te2_", "text_encoder_2.", "text_encoders.clip_g.transformer."),
    "text_encoder": (
        "lora_te_",
        "lora_te1_",
        "text_encoder.",
        "text_encoders.clip_l.transformer.",
        "text_encoders.clip_h.transformer.",
    ),
    "unet": ("lora_unet_", "unet.", "diffusion_model.", "model.diffusion_model."),
}
# A file that is for one component need not say which.
_UNNAMED = ""
_OTHER_KINDS = {"hada_w": "LoHa", "lokr_w": "LoKr", "lora_mid": "Tucker"}

# One layer's tensors, by role.
Roles = dict[str, Tensor]


class LayerUpdate(NamedTuple):
    """What a LoRA does to one layer."""

    layer: str
    tensors: Roles
    # The factor on `up @ down`.
    scale: float

    def to_weight(self, weight: Tensor) -> Tensor:
        """Returns what the LoRA adds to the layer's weight, in fp32."""
        tensors, weight = {role: tensor.float() for role, tensor in self.tensors.items()}, weight.float()
        added = weight.new_zeros(weight.shape)
        if "up" in tensors:
            added += (self.scale * tensors["up"].flatten(1) @ tensors["down"].flatten(1)).reshape(weight.shape)
        if "weight_difference" in tensors:
            added += tensors["weight_difference"].reshape(weight.shape)
        if "magnitude" in tensors:
            return _with_magnitude(weight + added, tensors["magnitude"]) - weight
        return added

    def to_bias(self) -> Tensor | None:
        """Returns what the LoRA adds to the layer's bias, if anything."""
        if "up_bias" in self.tensors:
            return self.scale * self.tensors["up_bias"].float()
        if "bias_difference" in self.tensors:
            return self.tensors["bias_difference"].float()
        return None


def read_lora(path: Path, source: Source) -> dict[str, list[LayerUpdate]]:
    """Returns a LoRA's updates by component. Raises ExportError unless every tensor has its place in the model."""
    tensors = read_tensors(path)
    by_component, config = _group_tensors(path, tensors), read_peft_config(path, list(tensors))
    updates = defaultdict(list)
    for component, by_layer in by_component.items():
        if component == _UNNAMED:
            component = _find_component(path, by_layer, config, source)
        layers = layers_of(component, source) if component in source.components else {}
        for name, roles in by_layer.items():
            # ComfyUI's first text encoder has this layer, though no Stable Diffusion uses its output.
            if (component, name) == ("text_encoder", "text_projection"):
                continue
            own_name, layer = layers.get(flat_name(name), ("", None))
            if not _fits(roles, layer):
                raise ExportError(
                    f"{path.name} is for another family of models: the {component} of {source.label} has no layer "
                    f"{name} of that size; pass another --lora"
                )
            updates[component].append(LayerUpdate(own_name, roles, _scale(component, name, roles, config)))
    return updates


def fuse_loras(model: nn.Module, component: str, source: Source) -> None:
    """Adds all the source's LoRAs to one component's weights, in place."""
    by_layer = defaultdict(list)
    for path, strength in source.loras:
        for update in read_lora(path, source).get(component, ()):
            by_layer[update.layer].append((update, strength))
    for name, updates in by_layer.items():
        layer = model.get_submodule(name)
        # Each update is worked out from the model's own weight, as it was trained, so their order makes no difference.
        layer.weight += sum(strength * update.to_weight(layer.weight) for update, strength in updates)
        for update, strength in updates:
            if (added := update.to_bias()) is not None:
                layer.bias += strength * added


def _group_tensors(path: Path, tensors: dict[str, Tensor]) -> dict[str, dict[str, Roles]]:
    """Groups a file's tensors by component, then by the layer's name in the file, and then by role."""
    for mark, kind in _OTHER_KINDS.items():
        if any(mark in key for key in tensors):
            raise ExportError(
                f"{path.name} is a {kind}, and --lora takes LoRAs, LoCons and DoRAs; merge it in elsewhere"
            )
    found: dict[str, dict[str, Roles]] = defaultdict(lambda: defaultdict(dict))
    for key, tensor in tensors.items():
        if not key.startswith(BUNDLE_PREFIX):
            name, role = _split_role(path, key)
            component, name = _split_component(name)
            # PEFT's magnitudes are per output, but a convolution's have the shape that elsewhere means per input.
            if ".lora_magnitude_vector" in key:
                tensor = tensor.flatten()
            found[component][name][role] = tensor
    if not found:
        raise ExportError(f"{path.name} holds no LoRA's tensors; pass another --lora")
    for by_layer in found.values():
        for name, roles in by_layer.items():
            needs_halves = roles.keys() - {"weight_difference", "bias_difference"}
            if needs_halves and not roles.keys() >= {"up", "down"}:
                raise ExportError(f"{path.name} has only half of its LoRA for {name}; download it again")
    return found


def _split_role(path: Path, key: str) -> tuple[str, str]:
    """Splits a tensor's name into its layer's name and its role."""
    for role, ending in _ROLES.items():
        if match := re.search(f"{ending}$", key):
            return key[: match.start()], role
    raise ExportError(f"{path.name} is not a LoRA that can be read: it holds {key}; pass another --lora")


def _split_component(name: str) -> tuple[str, str]:
    """Splits a layer's name into its component and the name within that."""
    name = name.replace(PEFT_PREFIX, "")
    for component, prefixes in _PREFIXES.items():
        for prefix in prefixes:
            if name.startswith(prefix):
                return component, name.removeprefix(prefix)
    return _UNNAMED, name


def _find_component(path: Path, by_layer: dict[str, Roles], config: PeftConfig, source: Source) -> str:
    """Returns the component that has these layers, for a file that doesn't name one.

    SDXL's two text encoders have the same layer names, at different widths.
    """
    if not all(flat_name(name).startswith(("encoder_layers_", "text_projection")) for name in by_layer):
        return "unet"
    fitting = []
    for encoder in source.text_encoders:
        layers = layers_of(encoder, source)
        if all(_fits(roles, layers.get(flat_name(name), ("", None))[1]) for name, roles in by_layer.items()):
            fitting.append(encoder)
    if len(fitting) < 2:
        return fitting[0] if fitting else "text_encoder"
    for encoder in fitting:
        if config.model_class == source.class_of(encoder) or path.absolute().parent.name == encoder:
            return encoder
    raise ExportError(f"{path.name} fits both text encoders; put it in a folder called {' or '.join(fitting)}")


def _fits(roles: Roles, layer: Any) -> bool:
    """Tells whether the layer exists, and the tensors have the right shapes for it."""
    if layer is None:
        return False
    outputs, *inputs = layer.weight.shape
    if "up" in roles:
        up, down = roles["up"], roles["down"]
        if min(up.ndim, down.ndim) < 2 or not down.numel():
            return False
        if (*up.flatten(1).shape, down[0].numel()) != (outputs, len(down), math.prod(inputs)):
            return False
    biases = 0 if getattr(layer, "bias", None) is None else outputs
    sizes = {"alpha": 1, "weight_difference": layer.weight.numel(), "up_bias": biases, "bias_difference": biases}
    if "magnitude" in roles:
        sizes["magnitude"] = layer.weight.shape[_magnitude_axis(roles["magnitude"])]
    return all(roles[role].numel() == size for role, size in sizes.items() if role in roles)


def _scale(component: str, name: str, roles: Roles, config: PeftConfig) -> float:
    """Returns the factor on `up @ down`, from the file's alpha or from PEFT's config."""
    if "down" not in roles:
        return 1
    rank = len(roles["down"])
    if "alpha" in roles:
        return float(roles["alpha"]) / rank
    return config.scale(component, name, rank)


def _with_magnitude(weight: Tensor, magnitude: Tensor) -> Tensor:
    """Rescales a weight as DoRA does: each output's or input's weights keep their direction, at a learnt length."""
    others = [axis for axis in range(weight.ndim) if axis != _magnitude_axis(magnitude)]
    lengths = weight.square().sum(others, keepdim=True).sqrt()
    return weight * magnitude.reshape(lengths.shape) / lengths.clamp(min=1e-12)


def _magnitude_axis(magnitude: Tensor) -> int:
    """Returns 0 if there is a magnitude for each output, and 1 if there is one for each input."""
    return int(magnitude.ndim > 1 and magnitude.shape[1] > 1)
