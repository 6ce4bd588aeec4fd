"""Loads a diffusion transformer and its text encoders, a few tensors at a time, in the type that is asked for."""

from typing import Any

import torch
from torch import Tensor

from ..architectures.original_names import split_layers
from ..architectures.recipe import TransformerRecipe
from .empty_models import empty_model
from .loading import check_loaded, empty_component
from .source import Component, Source
from .transformer_checkpoints import TRANSFORMER_PREFIX
from .weight_files import is_mostly_fp16, read_shapes, read_tensors_as

Tensors = dict[str, Tensor]
# transformers has these levels in some files and classes, and not in others.
_OPTIONAL_LEVELS = ("text_model.", "model.")


def empty_component_of(source: Source, name: str) -> Any:
    """Returns the layers of any source's component, with weights that take no memory."""
    component = source.components[name]
    if not source.recipe:
        return empty_component(name, component)
    return empty_model(source.recipe.architecture.component_class(name, component.config), component.config, "sdpa")


def load_huge_component(source: Source, name: str, dtype: torch.dtype) -> Any:
    """Loads a transformer or one of its text encoders, without its adapters."""
    assert source.recipe
    component, model = source.components[name], empty_component_of(source, name)
    shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    tensors: Tensors = {}
    for path in component.files:
        prefixes = _prefixes(source.recipe, name, component)
        for key, tensor in read_tensors_as(dtype, path, prefixes).items():
            tensors[key.removeprefix(next(each for each in prefixes if key.startswith(each)))] = tensor
    if name != "transformer":
        tensors = _for_text_encoder(tensors, shapes, component.is_checkpoint)
    elif component.is_checkpoint:
        tensors = _from_original_names(tensors, shapes, source.recipe)

    missing = [key for key, shape in shapes.items() if key not in tensors or tensors[key].shape != shape]
    check_loaded(name, component, sorted(missing), sorted(tensors.keys() - shapes.keys()))
    model.load_state_dict(tensors, assign=True)
    if hasattr(model, "tie_weights"):
        model.tie_weights()
    return model.eval().requires_grad_(False)


def is_stored_in_fp16(source: Source, name: str) -> bool:
    assert source.recipe
    component = source.components[name]
    return is_mostly_fp16(component.files[0], _prefixes(source.recipe, name, component))


def _prefixes(recipe: TransformerRecipe, name: str, component: Component) -> tuple[str, ...]:
    """Returns what the names of the component's tensors start with, in its files."""
    if not component.is_checkpoint:
        return ("",)
    if name != "transformer":
        return recipe.checkpoint_prefixes[name]
    has_prefix = any(key.startswith(TRANSFORMER_PREFIX) for key in read_shapes(component.files[0], allow_pickle=True))
    return (TRANSFORMER_PREFIX,) if has_prefix else ("",)


def _for_text_encoder(tensors: Tensors, shapes: dict[str, tuple[int, ...]], is_checkpoint: bool) -> Tensors:
    def bare(key: str) -> str:
        return key.removeprefix(next((level for level in _OPTIONAL_LEVELS if key.startswith(level)), ""))

    found = {bare(key): tensor for key, tensor in tensors.items()}
    # T5 has one table under two names, and a file may have either.
    for one, other in (
        ("shared.weight", "encoder.embed_tokens.weight"),
        ("encoder.embed_tokens.weight", "shared.weight"),
    ):
        if one in found:
            found[other] = found[one]
    # SD 3 uses CLIP-L without a projection, which diffusers' folders write as the identity.
    if is_checkpoint and "text_projection.weight" in shapes.keys() - found.keys():
        dtype = next(iter(found.values())).dtype
        found["text_projection.weight"] = torch.eye(*shapes["text_projection.weight"], dtype=dtype)
    return {key: found[bare(key)] for key in shapes if bare(key) in found}


def _from_original_names(tensors: Tensors, shapes: dict[str, tuple[int, ...]], recipe: TransformerRecipe) -> Tensors:
    layers = {key.removesuffix(".weight"): shape for key, shape in shapes.items() if not key.endswith(".bias")}
    parts_of, renamed = split_layers(recipe.original_names, layers), {}
    for key in list(tensors):
        tensor, (layer, _, role) = tensors.pop(key), key.rpartition(".")
        if key in parts_of:
            renamed[parts_of[key][0].layer] = tensor
        elif layer not in parts_of:
            renamed[key] = tensor
        # One of the wrong size is left out, and so is reported as missing.
        elif sum(len(part.rows) for part in parts_of[layer]) == len(tensor):
            for part in parts_of[layer]:
                is_whole = part.rows == list(range(len(tensor)))
                # The original calls a norm's weight its scale.
                renamed[f"{part.layer}.{role.replace('scale', 'weight')}"] = tensor if is_whole else tensor[part.rows]
    return renamed
