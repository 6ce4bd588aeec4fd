"""Reads LoRAs as kohya, diffusers, PEFT, LyCORIS, ComfyUI and OneTrainer save them, and finds each layer's place.

diffusers' own loader needs the whole pipeline in memory, and passes over layers that it can't place.
"""

import re
from collections import defaultdict
from pathlib import Path

from torch import Tensor, nn

from ...errors import ExportError
from ..source import TEXT_ENCODERS, Source
from ..weight_files import read_tensors
from .embeddings import BUNDLE_PREFIX
from .lora_layers import Layer, ModelLayers, flat_name, layers_of
from .lora_updates import LayerUpdate, Roles, fits, is_complete, magnitude_axis, rank_of
from .peft_configs import PEFT_PREFIX, PeftConfig, read_peft_config

_LYCORIS_ROLES = (
    *("hada_w1_a", "hada_w1_b", "hada_t1", "hada_w2_a", "hada_w2_b", "hada_t2"),
    *("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2"),
)
# What a tensor is to its layer, by the end of its name.
_ROLES = {
    "down": r"[._]lora(_linear_layer)?[._](down|A)(\.default)?\.weight",
    "up": r"[._]lora(_linear_layer)?[._](up|B)(\.default)?\.weight",
    "core": r"\.lora_mid\.weight",
    "up_bias": r"\.lora_B(\.default)?\.bias",
    "alpha": r"\.alpha",
    "magnitude": r"\.(dora_scale|lora_magnitude_vector(\.default)?(\.weight)?)",
    # ComfyUI stores whole differences for what is too small to split in two.
    "weight_difference": r"\.diff",
    "bias_difference": r"\.diff_b",
    **{role: rf"\.{role}(\.default)?" for role in _LYCORIS_ROLES},
}
# A file's prefixes don't tell a UNet from a transformer.
_DENOISER = "denoiser"
_PREFIXES = {
    "text_encoder_3": ("lora_te3_", "text_encoder_3."),
    "text_encoder_2": ("lora_te2_", "text_encoder_2.", "text_encoders.clip_g.transformer."),
    "text_encoder": (
        "lora_te_",
        "lora_te1_",
        "text_encoder.",
        "text_encoders.clip_l.transformer.",
        "text_encoders.clip_h.transformer.",
    ),
    _DENOISER: (
        *("lora_unet_", "lora_transformer_", "lycoris_"),
        *("unet.", "transformer.", "diffusion_model.", "model.diffusion_model."),
    ),
}
# A file that is for one component need not say which.
_UNNAMED = ""
# The second of SDXL's text encoders is the one with a projection.
_ENCODERS_BY_CLASS = dict(zip(("CLIPTextModel", "CLIPTextModelWithProjection"), TEXT_ENCODERS, strict=False))


class LoraFile:
    """A LoRA's tensors, grouped by component, then by the layer's name in the file, and then by role."""

    def __init__(self, path: Path) -> None:
        tensors = read_tensors(path)
        self.path = path
        self.has_embeddings = any(key.startswith(BUNDLE_PREFIX) for key in tensors)
        self.by_component = _group_tensors(path, tensors)
        self._config = read_peft_config(path, list(tensors))

    def place_in(self, model: ModelLayers) -> dict[str, list[LayerUpdate]]:
        """Returns its updates by component. Raises ExportError unless every tensor has its place in the model."""
        updates: dict[str, list[LayerUpdate]] = defaultdict(list)
        for component, by_layer in self.by_component.items():
            if component == _UNNAMED:
                component = self._find_component(by_layer, model)
            elif component == _DENOISER:
                component = model.denoiser
            for name, roles in by_layer.items():
                # ComfyUI's first text encoder has this layer, though no Stable Diffusion uses its output.
                if (component, name) == ("text_encoder", "text_projection") and not model.find(component, name):
                    continue
                # The pipeline was exported without this encoder.
                if model.recipe and component == model.recipe.optional_encoder and not model.has(component):
                    continue
                if not (layer := _fitting_layer(model, component, name, roles)):
                    raise ExportError(
                        f"{self.path.name} is for another family of models: the {component} of {model.label} has no "
                        f"layer {name} of that size; use a LoRA that was trained for this family"
                    )
                updates[component] += self._updates_of(layer, roles, _scale(component, name, roles, self._config))
        return updates

    def _updates_of(self, layer: Layer, roles: Roles, scale: float) -> list[LayerUpdate]:
        if not layer.parts:
            return [LayerUpdate(layer.name, roles, scale)]
        if len(layer.parts) > 1 and "magnitude" in roles and magnitude_axis(roles["magnitude"]):
            raise ExportError(
                f"{self.path.name} is a DoRA that rescales the inputs of {layer.name}, which is several layers here; "
                "merge it with its trainer, and export the merged model"
            )
        return [LayerUpdate(part.layer, roles, scale, part.rows) for part in layer.parts]

    def _find_component(self, by_layer: dict[str, Roles], model: ModelLayers) -> str:
        """Returns the component that has these layers, for a file that doesn't name one.

        SDXL's two text encoders have the same layer names, at different widths.
        """
        if not all(flat_name(name).startswith(("encoder_layers_", "text_projection")) for name in by_layer):
            return model.denoiser
        fitting = [
            encoder
            for encoder in TEXT_ENCODERS
            if all(_fitting_layer(model, encoder, name, roles) for name, roles in by_layer.items())
        ]
        if len(fitting) < 2:
            return fitting[0] if fitting else "text_encoder"
        for encoder in fitting:
            if encoder in (_ENCODERS_BY_CLASS.get(self._config.model_class or ""), self.path.absolute().parent.name):
                return encoder
        raise ExportError(f"{self.path.name} fits both text encoders; put it in a folder called {' or '.join(fitting)}")


def read_lora(path: Path, source: Source) -> dict[str, list[LayerUpdate]]:
    """Returns a LoRA's updates to a source, by component."""
    return LoraFile(path).place_in(layers_of(source))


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
        raise ExportError(f"{path.name} holds no LoRA's tensors; check that it is the right file")
    for by_layer in found.values():
        for name, roles in by_layer.items():
            if not is_complete(roles):
                raise ExportError(f"{path.name} has only half of its LoRA for {name}; download it again")
    return found


def _split_role(path: Path, key: str) -> tuple[str, str]:
    """Splits a tensor's name into its layer's name and its role."""
    for role, ending in _ROLES.items():
        if match := re.search(f"{ending}$", key):
            return key[: match.start()], role
    raise ExportError(f"{path.name} is not a LoRA that can be read: it holds {key}; check that it is the right file")


def _split_component(name: str) -> tuple[str, str]:
    """Splits a layer's name into its component and the name within that."""
    name = name.replace(PEFT_PREFIX, "")
    for component, prefixes in _PREFIXES.items():
        for prefix in prefixes:
            if name.startswith(prefix):
                return component, name.removeprefix(prefix)
    return _UNNAMED, name


def _fitting_layer(model: ModelLayers, component: str, name: str, roles: Roles) -> Layer | None:
    layer = model.find(component, name)
    if layer and fits(roles, layer.weight_shape, layer.bias_size):
        return layer
    return None


def _scale(component: str, name: str, roles: Roles, config: PeftConfig) -> float:
    """Returns the factor on the layer's product, from the file's alpha or from PEFT's config."""
    rank = rank_of(roles)
    if "alpha" not in roles:
        return config.scale(component, name, rank)
    # LyCORIS doesn't scale a LoKr of two whole matrices, whatever alpha it stores.
    if rank is None:
        return 1
    return float(roles["alpha"]) / rank
