"""Maps the names that LoRA files give to layers onto the model's own layers."""

import re
from collections.abc import Collection, Iterator
from itertools import count, takewhile
from typing import NamedTuple

from ...architectures.original_names import Part, split_layers
from ...architectures.recipe import TransformerRecipe
from ..source import Source

# The first trainers' names, which ComfyUI's LoRAs use, and kohya's for SDXL.
_ORIGINAL_NAMES = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "mid_block.resnets.0": "middle_block.0",
    "mid_block.attentions.0": "middle_block.1",
    "mid_block.resnets.1": "middle_block.2",
}
_ORIGINAL_ENDINGS = {
    "norm1": "in_layers.0",
    "norm2": "out_layers.0",
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}


class Layer(NamedTuple):
    """A layer that has weights."""

    # Its name in diffusers or transformers.
    name: str
    weight_shape: tuple[int, ...]
    bias_size: int = 0
    # For a layer of a transformer's original code: the layers that diffusers splits it into.
    parts: tuple[Part, ...] = ()


class ModelLayers:
    """A model's layers, to be looked up by any name that a LoRA may give them."""

    def __init__(
        self, label: str, by_component: dict[str, list[Layer]], recipe: TransformerRecipe | None = None
    ) -> None:
        self.label, self.recipe, self._components = label, recipe, set(by_component)
        self.denoiser = "transformer" if recipe else "unet"
        self._layers: dict[tuple[str, str], Layer] = {}
        for component, layers in by_component.items():
            blocks = dict(_original_blocks([layer.name for layer in layers])) if component == "unet" else {}
            for layer in layers:
                for alias in (layer.name, *_aliases(layer.name, blocks)):
                    self._layers[component, flat_name(alias)] = layer
        if recipe:
            for layer in _original_layers(by_component["transformer"], recipe):
                self._layers.setdefault(("transformer", flat_name(layer.name)), layer)

    def has(self, component: str) -> bool:
        return component in self._components

    def find(self, component: str, name: str) -> Layer | None:
        return self._layers.get((component, flat_name(name)))


def layers_of(source: Source) -> ModelLayers:
    """Lists the layers of the components that LoRAs are trained for."""
    # It imports diffusers, which takes seconds, and `ops lora add` has no need of it.
    from ..transformer_loading import empty_component_of

    by_component = {}
    for component in (source.denoiser, *source.text_encoders):
        weights = dict(empty_component_of(source, component).named_parameters())
        names = [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]
        by_component[component] = [
            Layer(name, tuple(weights[f"{name}.weight"].shape), len(weights.get(f"{name}.bias", ()))) for name in names
        ]
    return ModelLayers(source.label, by_component, source.recipe)


def _original_layers(layers: list[Layer], recipe: TransformerRecipe) -> Iterator[Layer]:
    """Yields a transformer's layers as its original code has them, where that is not as diffusers does."""
    by_name = {layer.name: layer for layer in layers}
    shapes = {layer.name: layer.weight_shape for layer in layers}
    for name, parts in split_layers(recipe.original_names, shapes).items():
        if parts:
            first, outputs = by_name[parts[0].layer], sum(len(part.rows) for part in parts)
            yield Layer(name, (outputs, *first.weight_shape[1:]), outputs if first.bias_size else 0, tuple(parts))


def _aliases(name: str, blocks: dict[str, str]) -> Iterator[str]:
    """Yields the other names that trainers give a layer."""
    # Before PEFT, diffusers named an attention's layers `to_q` to `to_out`, in a text encoder too.
    yield re.sub(r"(q|k|v|out)_proj$", r"to_\1", name).replace("to_out.0", "to_out")
    for block, original in blocks.items():
        if f"{name}.".startswith(f"{block}."):
            rest = name.removeprefix(block).removeprefix(".")
            yield f"{original}.{_ORIGINAL_ENDINGS.get(rest, rest)}".removesuffix(".")


def _original_blocks(layers: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yields each block's name in diffusers, with its name in the original Stable Diffusion code."""

    def numbered(prefix: str) -> list[str]:
        """Returns the names of a list's modules, such as `down_blocks.0` and `down_blocks.1`."""
        names = (f"{prefix}.{number}" for number in count())
        return list(takewhile(lambda name: any(layer.startswith(f"{name}.") for layer in layers), names))

    yield from _ORIGINAL_NAMES.items()
    for side, original, number in (("down", "input_blocks", 1), ("up", "output_blocks", 0)):
        for name in numbered(f"{side}_blocks"):
            for layer in range(len(numbered(f"{name}.resnets"))):
                yield f"{name}.resnets.{layer}", f"{original}.{number}.0"
                yield f"{name}.attentions.{layer}", f"{original}.{number}.1"
                number += 1
            if side == "up":
                # The upsampler comes after the last resnet, and after its attention if it has one.
                position = 2 if numbered(f"{name}.attentions") else 1
                yield f"{name}.upsamplers.0", f"{original}.{number - 1}.{position}"
            else:
                yield f"{name}.downsamplers.0.conv", f"{original}.{number}.0.op"
                number += 1


def flat_name(name: str) -> str:
    """Returns a layer's name in one form for all trainers. kohya writes dots as underscores, so this does too."""
    return name.replace(".processor", "").replace(".", "_").removeprefix("text_model_")
