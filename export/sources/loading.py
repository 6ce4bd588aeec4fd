"""Loads the components of a model with a UNet, and any model's VAE, as PyTorch models."""

import re
from functools import partial
from typing import Any

import torch
from diffusers.loaders import single_file_utils as original_names

from ...pipeline.models.sd_modules import component_class
from ..errors import ExportError
from .checkpoints import GUIDANCE_LAYER, PREFIXES
from .empty_models import empty_model
from .source import TEXT_ENCODERS, Component
from .weight_files import read_tensors, read_tensors_as

# The attention is always named, since a config may name an attention kernel on the hub, which is code.
_ATTENTION = {**dict.fromkeys(TEXT_ENCODERS, "sdpa"), "safety_checker": "eager"}
# The other components may have unused tensors, such as a VAE's discriminator and a text encoder's projection.
_MUST_USE_ALL_WEIGHTS = ("unet", "controlnet", "transformer")
# The prefix of a text encoder that is stored in OpenCLIP's format: SD 2's, and SDXL's second.
_OPEN_CLIP_PREFIXES = {"text_encoder": "cond_stage_model.model.", "text_encoder_2": "conditioner.embedders.1.model."}
# What diffusers once called the layers of a VAE's attention.
_OLD_VAE_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def load_base_component(name: str, component: Component, half: bool = False) -> Any:
    """Loads a component without its adapters, in fp32.

    With `half`, a denoiser is loaded in fp16 without ever being held in fp32, which would take 10 GB for SDXL's.
    """
    if component.is_checkpoint or half:
        model, missing, unused = _from_tensors(name, component, half)
    else:
        model, missing, unused = _from_pretrained(name, component)
    check_loaded(name, component, missing, unused)
    model = model.half() if half else model.float()
    return model.eval().requires_grad_(False)


def check_loaded(name: str, component: Component, missing: list[str], unused: list[str]) -> None:
    """Raises ExportError if the files lacked weights, or had some that the model has no place for and needs."""
    fix = "download it again"
    if component.is_checkpoint:
        fix += ", or pass another --config"
    if missing:
        raise ExportError(
            f"The {name} of {component.label} lacks weights of the right shape, such as {missing[0]}; {fix}"
        )
    if unused and name in _MUST_USE_ALL_WEIGHTS:
        raise ExportError(
            f"The {name} of {component.label} has weights that its config has no place for, such as {unused[0]}, "
            "and would draw wrongly without them; use the plain model, with its own configs"
        )


def empty_component(name: str, component: Component) -> Any:
    """Returns the component's layers, with weights that take no memory."""
    return empty_model(component_class(name, component.config), component.config, _ATTENTION.get(name, "eager"))


def _from_pretrained(name: str, component: Component) -> tuple[Any, list[str], list[str]]:
    """Loads a folder with the library's own loader, and returns what `_from_tensors` does."""
    options = {}
    if name in _ATTENTION:
        options["attn_implementation"] = _ATTENTION[name]
    model, info = component_class(name, component.config).from_pretrained(
        component.files[0].parent,
        use_safetensors=component.files[0].suffix == ".safetensors",
        variant=component.variant,
        output_loading_info=True,
        **options,
    )
    return model, sorted(info["missing_keys"]), sorted(info["unexpected_keys"])


def _from_tensors(name: str, component: Component, half: bool) -> tuple[Any, list[str], list[str]]:
    """Loads the files' tensors into an empty model.

    It returns the model, the names of the weights that the files lack, and the names of those that it has no place for.
    """
    model = empty_component(name, component)
    read: Any = partial(read_tensors_as, torch.float16) if half else read_tensors
    tensors: dict[str, Any] = {}
    for path in component.files:
        # A component that has a file to itself has no prefix.
        tensors |= read(path, PREFIXES.get(name, ("",))) or read(path)
    if name == "vae":
        tensors = {_with_current_vae_name(key): tensor for key, tensor in tensors.items()}
    shapes = {key: weight.shape for key, weight in model.named_parameters()}
    # FLUX.2's VAE has the statistics of its latents.
    shapes |= {key: buffer.shape for key, buffer in model.named_buffers() if key.startswith("bn.running_")}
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


def _with_current_vae_name(key: str) -> str:
    return re.sub(r"(?<=\.attentions\.0\.)\w+", lambda layer: _OLD_VAE_NAMES.get(layer[0], layer[0]), key)


def _rename(name: str, model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """Converts the original trainers' tensor names to those of diffusers or transformers."""
    if name not in TEXT_ENCODERS:
        convert = {
            "unet": original_names.convert_ldm_unet_checkpoint,
            "vae": original_names.convert_ldm_vae_checkpoint,
            "controlnet": original_names.convert_controlnet_checkpoint,
        }
        # diffusers' converter leaves this layer out.
        guidance = {f"time_embedding.{GUIDANCE_LAYER}": tensors[key] for key in tensors if key.endswith(GUIDANCE_LAYER)}
        return convert[name](tensors, model.config) | guidance
    open_clip = _OPEN_CLIP_PREFIXES[name]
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
