"""Loads a source's parts as PyTorch models."""

import re
from typing import Any

import torch
from diffusers.loaders import single_file_utils as original_names

from ...pipeline.models.sd_modules import component_class
from ..errors import ExportError
from .checkpoints import GUIDANCE_LAYER, PREFIXES
from .empty_models import empty_model
from .source import TEXT_ENCODERS, Component
from .weight_files import read_tensors, read_tensors_in_fp16

# Always named, since a config may name an attention kernel on the hub, which is code.
_ATTENTION = {**dict.fromkeys(TEXT_ENCODERS, "sdpa"), "safety_checker": "eager"}
# The others come with tensors that no picture needs, such as a VAE's discriminator and a text encoder's projection.
_MUST_USE_ALL_WEIGHTS = ("unet", "controlnet")
# What diffusers once called the layers of a VAE's attention.
_OLD_VAE_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def load_base_component(name: str, component: Component, half: bool = False) -> Any:
    """In fp32, or for a denoiser with `half`, in fp16 without ever holding it in fp32. SDXL's would take 10 GB."""
    if component.is_checkpoint or half:
        model, missing, unused = _from_tensors(name, component, half)
    else:
        model, report = component_class(name, component.config).from_pretrained(
            component.files[0].parent,
            use_safetensors=component.files[0].suffix == ".safetensors",
            variant=component.variant,
            output_loading_info=True,
            **({"attn_implementation": _ATTENTION[name]} if name in _ATTENTION else {}),
        )
        missing, unused = sorted(report["missing_keys"]), sorted(report["unexpected_keys"])
    fix = "download it again, or pass another --config" if component.is_checkpoint else "download it again"
    if missing:
        raise ExportError(
            f"The {name} of {component.label} lacks weights of the right shape, such as {missing[0]}; {fix}"
        )
    if unused and name in _MUST_USE_ALL_WEIGHTS:
        raise ExportError(
            f"The {name} of {component.label} has weights that its config has no place for, such as {unused[0]}, "
            "and would draw wrongly without them; use the plain model, with its own configs"
        )
    return (model.half() if half else model.float()).eval().requires_grad_(False)


def empty_component(name: str, component: Component) -> Any:
    """The model's layers, with weights that take no memory."""
    return empty_model(component_class(name, component.config), component.config, _ATTENTION.get(name, "eager"))


def _from_tensors(name: str, component: Component, half: bool) -> tuple[Any, list[str], list[str]]:
    """Returns the model, the weights that the files lack, and those that it has no place for."""
    model, read = empty_component(name, component), read_tensors_in_fp16 if half else read_tensors
    tensors: dict[str, Any] = {}
    for path in component.files:
        # The part may have a file to itself.
        tensors |= read(path, PREFIXES.get(name, ("",))) or read(path)
    if name == "vae":
        tensors = {_with_todays_vae_name(key): tensor for key, tensor in tensors.items()}
    shapes = {key: weight.shape for key, weight in model.named_parameters()}
    try:
        has_own_names = not component.is_checkpoint or shapes.keys() <= tensors.keys()
        renamed = tensors if has_own_names else _rename(name, model, tensors)
    except KeyError as error:
        return model, [str(error)], []
    # One trainer's linear layer is another's 1x1 convolution.
    fitting = {
        key: renamed[key].reshape(shape)
        for key, shape in shapes.items()
        if isinstance(renamed.get(key), torch.Tensor) and renamed[key].squeeze().shape == _squeezed(shape)
    }
    dtype = torch.float16 if half else torch.float32
    model.load_state_dict({key: tensor.to(dtype) for key, tensor in fitting.items()}, strict=False, assign=True)
    unused = [key for key, tensor in renamed.items() if key not in shapes and tensor is not None]
    return model, sorted(shapes.keys() - fitting.keys()), sorted(unused)


def _with_todays_vae_name(key: str) -> str:
    return re.sub(r"(?<=\.attentions\.0\.)\w+", lambda layer: _OLD_VAE_NAMES.get(layer[0], layer[0]), key)


def _rename(name: str, model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    if name not in TEXT_ENCODERS:
        convert = {
            "unet": original_names.convert_ldm_unet_checkpoint,
            "vae": original_names.convert_ldm_vae_checkpoint,
            "controlnet": original_names.convert_controlnet_checkpoint,
        }
        # diffusers' converter leaves this layer out.
        guidance = {f"time_embedding.{GUIDANCE_LAYER}": tensors[key] for key in tensors if key.endswith(GUIDANCE_LAYER)}
        return convert[name](tensors, model.config) | guidance
    open_clip = "conditioner.embedders.1.model." if name == "text_encoder_2" else "cond_stage_model.model."
    if any(key.startswith(open_clip) for key in tensors):
        if (projection := tensors.get(f"{open_clip}text_projection.weight")) is not None:
            tensors[f"{open_clip}text_projection"] = projection.T
        renamed = original_names.convert_open_clip_checkpoint(model, tensors, open_clip)
    else:
        renamed = original_names.convert_ldm_clip_checkpoint(tensors)
    # Some files and some classes have this level, and others don't.
    bare = {key.removeprefix("text_model."): tensor for key, tensor in renamed.items()}
    return {key: bare.get(key.removeprefix("text_model.")) for key, _ in model.named_parameters()}


def _squeezed(shape: torch.Size) -> tuple[int, ...]:
    return tuple(side for side in shape if side != 1)
