"""Maps the names that LoRA files give to layers onto the model's own layers."""

import re
from collections.abc import Iterator
from typing import Any

from ..loading import empty_component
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


def layers_of(component: str, source: Source) -> dict[str, tuple[str, Any]]:
    """Returns each layer that has weights, with its own name, under every `flat_name` that a file may give it."""
    model = empty_component(component, source.components[component])
    blocks = dict(_original_blocks(model)) if component == "unet" else {}
    return {
        flat_name(alias): (name, layer)
        for name, layer in model.named_modules()
        if getattr(layer, "weight", None) is not None
        for alias in (name, *_aliases(name, blocks))
    }


def _aliases(name: str, blocks: dict[str, str]) -> Iterator[str]:
    """Yields the other names that trainers give a layer."""
    # Before PEFT, diffusers named an attention's layers `to_q` to `to_out`, in a text encoder too.
    yield re.sub(r"(q|k|v|out)_proj$", r"to_\1", name).replace("to_out.0", "to_out")
    for block, original in blocks.items():
        if f"{name}.".startswith(f"{block}."):
            rest = name.removeprefix(block).removeprefix(".")
            yield f"{original}.{_ORIGINAL_ENDINGS.get(rest, rest)}".removesuffix(".")


def _original_blocks(unet: Any) -> Iterator[tuple[str, str]]:
    """Yields each block's name in diffusers, with its name in the original Stable Diffusion code."""
    yield from _ORIGINAL_NAMES.items()
    for side, original, number in (("down", "input_blocks", 1), ("up", "output_blocks", 0)):
        for level, block in enumerate(getattr(unet, f"{side}_blocks")):
            name = f"{side}_blocks.{level}"
            for layer in range(len(block.resnets)):
                yield f"{name}.resnets.{layer}", f"{original}.{number}.0"
                yield f"{name}.attentions.{layer}", f"{original}.{number}.1"
                number += 1
            if side == "up":
                # The upsampler comes after the last resnet, and after its attention if it has one.
                position = 2 if hasattr(block, "attentions") else 1
                yield f"{name}.upsamplers.0", f"{original}.{number - 1}.{position}"
            else:
                yield f"{name}.downsamplers.0.conv", f"{original}.{number}.0.op"
                number += 1


def flat_name(name: str) -> str:
    """Returns a layer's name in one form for all trainers. kohya writes dots as underscores, so this does too."""
    return name.replace(".processor", "").replace(".", "_").removeprefix("text_model_")
