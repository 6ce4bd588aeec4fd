"""Detects a model's family, and from that its defaults and its scheduler. Export's flags overrule what it finds."""

from dataclasses import replace
from typing import Any, NamedTuple

from ...pipeline.models.architecture import INPAINTING, INSTRUCT, PLAIN
from ...pipeline.sampling.schedulers import find_incompatibility
from ...pipeline.spec.manifest import Defaults
from ..settings import DISTILLATIONS, ModelOverrides
from ..sources.source import Config, Source, decoder_widths
from .distillation import Distillation, detect_distillation, is_official_turbo_file

# The scheduler that each distillation needs.
_SCHEDULERS = {"turbo": "EulerAncestralDiscreteScheduler", "lightning": "EulerDiscreteScheduler", "lcm": "LCMScheduler"}
_DENOISER_TITLES = {INPAINTING: "inpainting", INSTRUCT: "InstructPix2Pix"}
# What diffusers' pipelines for SD 1.x and 2.x force on the scheduler that they are loaded with.
_CORRECTIONS = {"steps_offset": 1, "clip_sample": False}


class Family(NamedTuple):
    """What export has detected about a model, beyond its architecture."""

    title: str
    denoiser_type: str
    native_size: tuple[int, int]
    defaults: Defaults
    scheduler_class: str
    # This has only the keys that the source sets.
    scheduler_config: Config
    scheduler_corrections: Config


def detect_family(source: Source, overrides: ModelOverrides | None = None) -> Family:
    overrides = overrides or ModelOverrides()
    denoiser_type = _detect_denoiser_type(source)
    distilled = detect_distillation(source, overrides)
    corrections = _scheduler_corrections(source, denoiser_type)
    scheduler_class, scheduler_config = _choose_scheduler(source, corrections, distilled, overrides)
    return Family(
        title=_title(source, denoiser_type, distilled, scheduler_config),
        denoiser_type=denoiser_type,
        native_size=overrides.native_size or _native_size(source),
        defaults=_choose_defaults(source, denoiser_type, distilled, overrides),
        scheduler_class=scheduler_class,
        scheduler_config=scheduler_config,
        scheduler_corrections=corrections,
    )


def _detect_denoiser_type(source: Source) -> str:
    """Goes by the UNet's inputs: InstructPix2Pix adds an image's latents, and inpainting a mask as well."""
    latent_channels = source.components["vae"].config.get("latent_channels", 4)
    extra_channels = source.components["unet"].config.get("in_channels", 4) - latent_channels
    if extra_channels == 0:
        return PLAIN
    if extra_channels == latent_channels:
        return INSTRUCT
    return INPAINTING


def _embeds_guidance(source: Source) -> bool:
    """Tells whether the UNet takes the guidance scale as an input, as a full LCM's does."""
    return bool(source.components["unet"].config.get("time_cond_proj_dim"))


def _choose_defaults(
    source: Source, denoiser_type: str, distilled: Distillation | None, overrides: ModelOverrides
) -> Defaults:
    defaults = Defaults(guidance_scale=5.0 if source.is_sdxl else 7.5)
    if source.is_sdxl and denoiser_type == INPAINTING:
        # At 1 it leaves the repainted part duller than the rest.
        defaults = replace(defaults, strength_with_mask=0.99)
    if distilled:
        defaults = replace(defaults, steps=distilled.steps, guidance_scale=1.0)
    if _embeds_guidance(source):
        defaults = replace(defaults, guidance_scale=8.0)
    return with_overrides(defaults, overrides)


def with_overrides(defaults: Defaults, overrides: ModelOverrides) -> Defaults:
    names = ("steps", "guidance_scale", "scheduler", "prompt", "negative_prompt", "strength")
    chosen: dict[str, Any] = {name: getattr(overrides, name) for name in names}
    chosen |= {"strength_with_mask": overrides.strength, "hires": int(overrides.hires)}
    return replace(defaults, **{name: value for name, value in chosen.items() if value is not None})


def _scheduler_corrections(source: Source, denoiser_type: str) -> Config:
    """Returns the values that diffusers' pipeline for this model would force on its scheduler."""
    if source.is_sdxl or denoiser_type == INSTRUCT or _embeds_guidance(source):
        return {}
    return _CORRECTIONS


def _choose_scheduler(
    source: Source, corrections: Config, distilled: Distillation | None, overrides: ModelOverrides
) -> tuple[str, Config]:
    """Returns the class and the config of the pipeline's default scheduler."""
    scheduler_class = source.class_of("scheduler") or ""
    config: Config = {key: corrections.get(key, value) for key, value in source.scheduler_config.items()}
    if distilled and not _has_scheduler_for(distilled.kind, source):
        scheduler_class = _SCHEDULERS[distilled.kind]
        if distilled.kind == "lcm":
            config["clip_sample"] = False
        else:
            config["timestep_spacing"] = "trailing"
    if overrides.prediction_type:
        config["prediction_type"] = overrides.prediction_type
    elif distilled and distilled.predicts_sample:
        config["prediction_type"] = "sample"
    if find_incompatibility(scheduler_class, config):
        scheduler_class = "EulerDiscreteScheduler"
    return scheduler_class, config


def _title(source: Source, denoiser_type: str, distilled: Distillation | None, scheduler_config: Config) -> str:
    """Names the family for the user, such as `SDXL Turbo` or `SD 1.x inpainting`."""
    if source.is_sdxl:
        words = ["SDXL"]
    elif source.components["unet"].config.get("use_linear_projection"):
        words = ["SD 2.x"]
    else:
        words = ["SD 1.x"]
    if distilled:
        words.append(DISTILLATIONS[distilled.kind])
    if denoiser_type != PLAIN:
        words.append(_DENOISER_TITLES[denoiser_type])
    if scheduler_config.get("prediction_type") == "v_prediction":
        words.append("(v-prediction)")
    return " ".join(words)


def _has_scheduler_for(distillation: str, source: Source) -> bool:
    """Tells whether the model's own scheduler already suits this distillation.

    A single file has only its base model's scheduler, and so may a folder that was converted from one.
    """
    if source.components["unet"].is_checkpoint:
        return False
    is_lcm = source.class_of("scheduler") == "LCMScheduler"
    if distillation == "lcm":
        return is_lcm
    return not is_lcm and source.scheduler_config.get("timestep_spacing") == "trailing"


def _native_size(source: Source) -> tuple[int, int]:
    """Returns the width and height that the model was trained at."""
    unet = source.components["unet"]
    sample_size = unet.config.get("sample_size") or 64
    height, width = (sample_size, sample_size) if isinstance(sample_size, int) else sample_size
    # Models saved before diffusers 0.9 often say 32 for 64, and diffusers' pipelines correct it.
    saved_by = [int(part) for part in unet.config.get("_diffusers_version", "0.9").split(".")[:2]]
    if (height < 64 and saved_by < [0, 9]) or is_official_turbo_file(source):
        height = width = 64
    scale = 2 ** (len(decoder_widths(source.components["vae"].config)) - 1)
    return width * scale, height * scale
