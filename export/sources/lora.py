"""Reads LoRAs in kohya's format and in diffusers' three, and adds them to a model's weights.

diffusers' own loader needs the whole pipeline in memory, and passes over layers that it can't place.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..errors import ExportError
from .loading import outline
from .source import Source
from .weight_files import read_metadata, read_tensors

_KEY = re.compile(
    r"(?P<layer>.+?)(?:[._]lora(?:_linear_layer)?[._](?P<half>down|up|A|B)(?:\.default)?\.weight|\.alpha)"
)
_COMPONENTS = {
    "text_encoder_2": ("lora_te2_", "text_encoder_2."),
    "text_encoder": ("lora_te_", "lora_te1_", "text_encoder."),
    "unet": ("lora_unet_", "unet.", "base_model.model.", ""),
}
_OTHER_KINDS = {
    "dora_scale": "DoRA",
    "lora_magnitude": "DoRA",
    "hada_w": "LoHa",
    "lokr_w": "LoKr",
    "lora_mid": "Tucker",
}
# The first trainers' names, which kohya's LoRAs for SDXL use.
_ORIGINAL_NAMES = {
    "conv_in": "input_blocks.0.0",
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
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}


class Change(NamedTuple):
    """Adds `scale * up @ down` to a layer's weight."""

    layer: str
    up: Tensor
    down: Tensor
    scale: float


def read_lora(path: Path, source: Source) -> dict[str, list[Change]]:
    """By component. Raises unless every tensor in the file has its place in the model."""
    halves = _read_halves(path)
    layers = {name: _layers_of(name, source) for name in {component for component, _ in halves} & source.parts.keys()}
    settings, changes = json.loads(read_metadata(path).get("lora_adapter_metadata", "{}")), defaultdict(list)
    for (component, name), tensors in halves.items():
        if not tensors.keys() >= {"up", "down"}:
            raise ExportError(f"{path.name} has only half of its LoRA for {name}; download it again")
        up, down = tensors["up"].flatten(1), tensors["down"].flatten(1)
        layer, shape = layers.get(component, {}).get(_flat(name), ("", (0,)))
        if (len(up), down.shape[1], up.shape[1]) != (shape[0], math.prod(shape[1:]), len(down)):
            raise ExportError(
                f"{path.name} is for another family of models: the {component} of {source.label} has no layer "
                f"{name} of that size; pass another --lora"
            )
        rank = len(down)
        scale = float(tensors["alpha"]) / rank if "alpha" in tensors else _stated_scale(settings, component, name, rank)
        changes[component].append(Change(layer, up, down, scale))
    return changes


def fuse_loras(model: nn.Module, component: str, source: Source) -> None:
    for path, strength in source.loras:
        for layer, up, down, scale in read_lora(path, source).get(component, ()):
            weight = model.get_submodule(layer).weight
            weight += (strength * scale * up.float() @ down.float()).reshape(weight.shape)


def _read_halves(path: Path) -> dict[tuple[str, str], dict[str, Tensor]]:
    tensors = read_tensors(path)
    for mark, kind in _OTHER_KINDS.items():
        if any(mark in key for key in tensors):
            raise ExportError(
                f"{path.name} is a {kind}, and --lora takes plain LoRAs and LoCons; merge it in elsewhere"
            )
    halves: dict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (match := _KEY.fullmatch(key)):
            raise ExportError(f"{path.name} is not a LoRA that can be read: it holds {key}; pass another --lora")
        component, prefix = next((c, p) for c, prefixes in _COMPONENTS.items() for p in prefixes if key.startswith(p))
        half = {"A": "down", "B": "up", None: "alpha"}.get(match["half"], match["half"])
        halves[component, match["layer"].removeprefix(prefix)][half] = tensor
    if not halves:
        raise ExportError(f"{path.name} holds no tensors; pass another --lora")
    return halves


def _stated_scale(settings: dict[str, Any], component: str, layer: str, rank: int) -> float:
    """diffusers keeps PEFT's config in the file's metadata."""
    patterns = settings.get(f"{component}.alpha_pattern") or {}
    own = [alpha for ending, alpha in patterns.items() if f".{layer}".endswith(f".{ending}")]
    alpha = own[0] if own else settings.get(f"{component}.lora_alpha", rank)
    return alpha / (math.sqrt(rank) if settings.get(f"{component}.use_rslora") else rank)


def _layers_of(component: str, source: Source) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Each layer's own name and shape, under every name that a file may give it."""
    model = outline(component, source.parts[component])
    blocks = dict(_original_blocks(model)) if component == "unet" else {}
    return {
        _flat(alias): (name, tuple(layer.weight.shape))
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
        for alias in (name, *_aliases(name, blocks))
    }


def _aliases(name: str, blocks: dict[str, str]) -> Iterator[str]:
    # Before PEFT, diffusers named an attention's layers `to_q` to `to_out`, in a text encoder too.
    yield re.sub(r"(q|k|v|out)_proj$", r"to_\1", name).replace("to_out.0", "to_out")
    for block, original in blocks.items():
        if f"{name}.".startswith(f"{block}."):
            rest = name.removeprefix(block).removeprefix(".")
            yield f"{original}.{_ORIGINAL_ENDINGS.get(rest, rest)}".removesuffix(".")


def _original_blocks(unet: Any) -> Iterator[tuple[str, str]]:
    yield from _ORIGINAL_NAMES.items()
    for side, original, number in (("down", "input_blocks", 1), ("up", "output_blocks", 0)):
        for level, block in enumerate(getattr(unet, f"{side}_blocks")):
            name = f"{side}_blocks.{level}"
            for layer in range(len(block.resnets)):
                yield f"{name}.resnets.{layer}", f"{original}.{number}.0"
                yield f"{name}.attentions.{layer}", f"{original}.{number}.1"
                number += 1
            if side == "up":
                yield f"{name}.upsamplers.0", f"{original}.{number - 1}.{1 + hasattr(block, 'attentions')}"
            else:
                yield f"{name}.downsamplers.0.conv", f"{original}.{number}.0.op"
                number += 1


def _flat(name: str) -> str:
    """kohya writes dots as underscores."""
    return name.replace(".processor", "").replace(".", "_").removeprefix("text_model_")
