"""Opens a diffusion transformer's single file. Most hold the transformer alone, so the rest is its base model's."""

import re
from dataclasses import replace
from pathlib import Path

from ..architectures import find_recipes
from ..architectures.recipe import TransformerRecipe
from ..errors import ExportError
from ..settings import SourceOptions
from .folders import Folder, find_folder, read_pipeline
from .names import ModelName
from .source import Component, Source
from .weight_files import Shapes, read_metadata

TRANSFORMER_PREFIX = "model.diffusion_model."
# Tensors that scale or pack the weights, in ComfyUI's and bitsandbytes' formats.
_QUANTIZED = re.compile(r"scaled_fp8|\.(scale_weight|weight_scale|comfy_quant|absmax|qweight)$|\.quant_state\.")
_ADAPTER = re.compile(r"lora_|lora\.|hada_|lokr_")


def recipe_for_checkpoint(shapes: Shapes) -> TransformerRecipe | None:
    """Returns the recipe of the transformer that a file holds, if it holds one."""
    names = " ".join(shapes)
    if _ADAPTER.search(names):
        return None
    return next(
        (each for each in find_recipes().values() if all(mark in names for mark in each.checkpoint_marks)), None
    )


def open_transformer_checkpoint(
    path: Path, shapes: Shapes, recipe: TransformerRecipe, options: SourceOptions
) -> tuple[Source, Folder]:
    """Returns the source, and the folder that has the weights of each component that the file lacks."""
    if any(map(_QUANTIZED.search, shapes)):
        raise ExportError(
            f"{path.name} has weights that are already quantised, in another program's format; download the bf16 or "
            "fp16 file, and export will choose 8 bits if the card needs that"
        )
    folder = find_folder(options.config or recipe.base_model(ModelName(path.name), shapes), "--config")
    configs = read_pipeline(folder, wants_t5=options.t5)
    if configs.recipe is not recipe:
        raise ExportError(f"{configs.label} is another kind of model than {path.name}; pass another --config")
    components = dict(configs.components)
    for name, component in components.items():
        if name == "transformer" or any(key.startswith(recipe.checkpoint_prefixes.get(name, ())) for key in shapes):
            components[name] = Component(path.name, component.config, (path,), is_checkpoint=True)
    return replace(configs, label=path.name, components=components, header=read_metadata(path)), folder
