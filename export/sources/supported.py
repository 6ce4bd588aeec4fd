"""Checks from its configs that a model can be served. Only our own choice of classes is ever loaded."""

from ..errors import ExportError
from .source import Component, Config, Source, class_in, decoder_widths, is_tiny

_PIPELINES = {
    *(
        f"StableDiffusion{size}{control}{task}Pipeline"
        for size in ("", "XL")
        for control in ("", "ControlNet")
        for task in ("", "Img2Img", "Inpaint")
    ),
    "StableDiffusionInstructPix2PixPipeline",
    "LatentConsistencyModelPipeline",
    "LatentConsistencyModelImg2ImgPipeline",
}
_OTHER_FAMILIES = {"StableDiffusion3": "Stable Diffusion 3", "Flux": "Flux", "StableCascade": "Stable Cascade"}
_VAES = ("AutoencoderKL", "AutoencoderTiny")
_CLASSES = {
    "text_encoder": ("CLIPTextModel",),
    "text_encoder_2": (None, "CLIPTextModelWithProjection"),
    "unet": ("UNet2DConditionModel",),
    "vae": _VAES,
    "safety_checker": (None, "StableDiffusionSafetyChecker"),
}
_UNSUPPORTED_KEYS = {
    "text_encoder": ("use_attention_mask",),
    "unet": ("class_embed_type", "num_class_embeds", "encoder_hid_dim"),
    "vae": ("latents_mean", "shift_factor"),
    "controlnet": ("class_embed_type", "num_class_embeds", "global_pool_conditions"),
}
# These have another kind of noise schedule, which no request's `scheduler` could follow.
_OTHER_SCHEDULERS = ("EDM", "FlowMatch", "CosineDPM")
# These families' latents have one shape and different meanings. A VAE's config tells them apart by its scaling factor.
_LATENT_SPACES = {0.18215: "SD 1.x and 2.x", 0.13025: "SDXL"}
_SHARED_WITH_UNET = ("cross_attention_dim", "block_out_channels", "layers_per_block", "addition_embed_type")


def unsupported_model_error(label: str, reason: str) -> ExportError:
    return ExportError(f"{label} can't be served: {reason}. Use a model of Stable Diffusion 1.x, 2.x or SDXL")


def check_pipeline(label: str, index: Config) -> None:
    """Raises ExportError unless model_index.json names only classes that can be served."""
    pipeline = index.get("_class_name")
    if isinstance(pipeline, list):
        raise unsupported_model_error(label, "it needs code of its own, which is never run")
    if not isinstance(pipeline, str) or pipeline not in _PIPELINES:
        known = [f" ({name})" for start, name in _OTHER_FAMILIES.items() if str(pipeline).startswith(start)]
        raise unsupported_model_error(label, f"it is a {pipeline}{''.join(known)}")
    if class_in(index, "text_encoder_2") and not class_in(index, "text_encoder"):
        raise unsupported_model_error(label, "it is SDXL's refiner")
    if (scheduler := str(class_in(index, "scheduler"))).startswith(_OTHER_SCHEDULERS):
        raise unsupported_model_error(label, f"its scheduler is {scheduler}")
    for component, expected in _CLASSES.items():
        if (found := class_in(index, component)) not in expected:
            raise unsupported_model_error(label, f"its {component} is a {found}")
        if found and index[component][0] not in ("diffusers", "transformers", "stable_diffusion"):
            raise unsupported_model_error(label, f"its {component} needs code of its own, which is never run")


def check_components(source: Source) -> None:
    """Raises ExportError if a component's config asks for something that serving doesn't do."""
    for name, component in source.components.items():
        for key in (*_UNSUPPORTED_KEYS.get(name, ()), "quantization_config"):
            if component.config.get(key):
                raise unsupported_model_error(component.label, f"its {name} sets {key}")
    unet, vae = source.components["unet"].config, source.components["vae"].config
    channels, latents = unet.get("in_channels", 4), vae.get("latent_channels", 4)
    # A plain UNet, an inpainting one, and InstructPix2Pix.
    supported_channels = [latents, 2 * latents + 1]
    if not source.is_sdxl:
        supported_channels.append(2 * latents)
    if channels not in supported_channels:
        raise unsupported_model_error(source.label, f"its UNet takes {channels} channels")
    expected_embedding = "text_time" if source.is_sdxl else None
    if unet.get("addition_embed_type") != expected_embedding:
        raise unsupported_model_error(
            source.label, f"its UNet's addition_embed_type is {unet.get('addition_embed_type')}"
        )
    if channels == 2 * latents and (is_tiny(vae) or "controlnet" in source.components):
        raise ExportError("InstructPix2Pix takes neither a tiny autoencoder nor a ControlNet; export it without")


def check_vae(source: Source, vae: Component) -> None:
    """Raises ExportError unless `vae` can replace the source's own."""

    def latents(config: Config) -> str:
        return f"{config.get('latent_channels', 4)} channels at 1/{2 ** (len(decoder_widths(config)) - 1)} size"

    if (kind := vae.config.get("_class_name")) not in _VAES:
        raise ExportError(f"{vae.label} is a {kind}; --vae takes an AutoencoderKL or an AutoencoderTiny")
    needed, given = latents(source.components["vae"].config), latents(vae.config)
    if needed != given:
        raise ExportError(f"{source.label} needs latents of {needed}, and {vae.label} has {given}; pass another --vae")
    own, other = _latent_space(source.components["vae"].config), _latent_space(vae.config)
    if own and other and own != other:
        raise ExportError(f"{source.label} needs a VAE for {own}, and {vae.label} is for {other}; pass another --vae")


def _latent_space(vae_config: Config) -> str | None:
    """Returns the family whose latents this VAE makes, if its config tells."""
    if is_tiny(vae_config):
        return None
    return _LATENT_SPACES.get(vae_config.get("scaling_factor", 0.18215))


def check_controlnet(source: Source, controlnet: Component) -> None:
    """Raises ExportError unless the ControlNet was made for a UNet like the source's."""
    if (kind := controlnet.config.get("_class_name")) != "ControlNetModel":
        raise ExportError(f"{controlnet.label} is a {kind}; --controlnet takes a ControlNetModel")
    for key in _SHARED_WITH_UNET:
        needed, given = source.components["unet"].config.get(key), controlnet.config.get(key)
        if needed != given:
            raise ExportError(
                f"{controlnet.label} is for another family of models: its {key} is {given}, and {source.label} has "
                f"{needed}; pass another --controlnet"
            )
