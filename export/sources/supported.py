"""Checks from its configs that a model can be served. Only our own choice of classes is ever loaded."""

from collections.abc import Mapping

from ...pipeline.sampling.schedulers import FLOW_MATCH_EULER
from ..architectures import find_recipes
from ..architectures.recipe import TransformerRecipe
from ..errors import ExportError, unsupported_model_error
from ..settings import SourceOptions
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
    "vae": ("latents_mean",),
    "controlnet": ("class_embed_type", "num_class_embeds", "global_pool_conditions"),
}
# These have another kind of noise schedule, which no request's `scheduler` could follow.
_OTHER_SCHEDULERS = ("EDM", "FlowMatch", "CosineDPM")
# These families' latents have one shape and different meanings. A VAE's config tells them apart by its scaling factor.
_LATENT_SPACES = {0.18215: "SD 1.x and 2.x", 0.13025: "SDXL", 1.5305: "SD 3", 0.3611: "FLUX.1 and Z-Image"}
_SHARED_WITH_UNET = ("cross_attention_dim", "block_out_channels", "layers_per_block", "addition_embed_type")


def recipe_for(index: Config) -> TransformerRecipe | None:
    """Returns the recipe for a model_index.json, if that is a diffusion transformer's."""
    return next((recipe for recipe in find_recipes().values() if index.get("_class_name") in recipe.pipelines), None)


def check_pipeline(label: str, index: Config) -> None:
    """Raises ExportError unless model_index.json names only classes that can be served."""
    pipeline = index.get("_class_name")
    if isinstance(pipeline, list):
        raise unsupported_model_error(label, "it needs code of its own, which is never run")
    if recipe := recipe_for(index):
        _check_classes(label, index, _classes_of(recipe))
        return
    if not isinstance(pipeline, str) or pipeline not in _PIPELINES:
        raise unsupported_model_error(label, f"it is a {pipeline}")
    if class_in(index, "text_encoder_2") and not class_in(index, "text_encoder"):
        raise unsupported_model_error(label, "it is SDXL's refiner")
    if (scheduler := str(class_in(index, "scheduler"))).startswith(_OTHER_SCHEDULERS):
        raise unsupported_model_error(label, f"its scheduler is {scheduler}")
    _check_classes(label, index, _CLASSES)


def _classes_of(recipe: TransformerRecipe) -> dict[str, tuple[str | None, ...]]:
    classes: dict[str, tuple[str | None, ...]] = {"scheduler": (FLOW_MATCH_EULER,), "vae": recipe.vae_classes}
    for component, full_name in recipe.architecture.component_classes.items():
        name = full_name.partition(".")[2]
        # A language model may have been saved with the head that predicts words, which is left unread.
        classes[component] = (name, name.replace("Model", "ForCausalLM"))
        if component == recipe.optional_encoder:
            classes[component] += (None,)
    return classes


def _check_classes(label: str, index: Config, classes: Mapping[str, tuple[str | None, ...]]) -> None:
    for component, expected in classes.items():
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
    if not source.recipe:
        _check_unet(source)


def _check_unet(source: Source) -> None:
    if source.components["vae"].config.get("shift_factor"):
        raise unsupported_model_error(source.components["vae"].label, "its vae sets shift_factor")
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


def check_options(source: Source, options: SourceOptions, prediction_type: str | None) -> None:
    """Raises ExportError for a flag that is for another kind of model."""
    for_unets = {
        "--controlnet": options.controlnet,
        "--embedding": options.embeddings,
        "--clip-skip": options.clip_skip > 1,
        "--prediction-type": prediction_type,
    }
    for flag, is_given in for_unets.items():
        if is_given and source.recipe:
            raise ExportError(f"{flag} is for SD 1.x, 2.x and SDXL, and {source.label} is a transformer; leave it out")
    if not options.t5 and not (source.recipe and source.recipe.optional_encoder):
        raise ExportError(f"--no-t5 is for SD 3 and 3.5, and not for {source.label}; leave it out")


def check_vae(source: Source, vae: Component) -> None:
    """Raises ExportError unless `vae` can replace the source's own."""

    def latents(config: Config) -> str:
        return f"{config.get('latent_channels', 4)} channels at 1/{2 ** (len(decoder_widths(config)) - 1)} size"

    classes = source.recipe.vae_classes if source.recipe else _VAES
    if (kind := vae.config.get("_class_name")) not in classes:
        raise ExportError(f"{vae.label} is a {kind}; --vae takes an {' or an '.join(classes)}")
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
