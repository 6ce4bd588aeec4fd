"""Tells a model's family, and from that its defaults and its scheduler. What it can't tell, export's flags say."""

from dataclasses import replace
from typing import Any, NamedTuple

from ...pipeline.models.architecture import INPAINTING, INSTRUCT, PLAIN
from ...pipeline.sampling.schedulers import find_incompatibility
from ...pipeline.spec.manifest import Defaults
from ..settings import DISTILLATIONS, ModelOverrides
from ..sources.source import Config, Source, decoder_widths
from .distillation import detect_distillation, is_official_turbo_file

_SCHEDULERS = {"turbo": "EulerAncestralDiscreteScheduler", "lightning": "EulerDiscreteScheduler", "lcm": "LCMScheduler"}
_TASKS = {PLAIN: "", INPAINTING: "inpainting", INSTRUCT: "InstructPix2Pix"}
# What diffusers' pipelines for SD 1.x and 2.x force on the scheduler that they are loaded with.
_CORRECTIONS = {"steps_offset": 1, "clip_sample": False}


class Family(NamedTuple):
    title: str
    task: str
    native_size: tuple[int, int]
    defaults: Defaults
    scheduler_class: str
    # Only the keys that are set.
    scheduler_config: Config
    scheduler_corrections: Config


def detect_family(source: Source, overrides: ModelOverrides | None = None) -> Family:
    overrides, unet = overrides or ModelOverrides(), source.components["unet"].config
    is_xl = "text_encoder_2" in source.components
    base = "SDXL" if is_xl else "SD 2.x" if unet.get("use_linear_projection") else "SD 1.x"
    extra_channels = unet.get("in_channels", 4) - (latents := source.components["vae"].config.get("latent_channels", 4))
    task = {0: PLAIN, latents: INSTRUCT}.get(extra_channels, INPAINTING)
    distilled = detect_distillation(source, overrides)

    defaults = Defaults(guidance_scale=5.0 if is_xl else 7.5)
    if is_xl and task == INPAINTING:
        # At 1 it leaves the repainted part duller than the rest.
        defaults = replace(defaults, strength_with_mask=0.99)
    if distilled:
        defaults = replace(defaults, steps=distilled.steps, guidance_scale=1.0)
    if unet.get("time_cond_proj_dim"):
        defaults = replace(defaults, guidance_scale=8.0)
    chosen: dict[str, Any] = {name: getattr(overrides, name) for name in ("steps", "guidance_scale", "scheduler")}
    defaults = replace(defaults, **{name: value for name, value in chosen.items() if value is not None})

    corrections = {} if is_xl or task == INSTRUCT or unet.get("time_cond_proj_dim") else _CORRECTIONS
    scheduler_class = source.class_of("scheduler") or ""
    config: Config = {key: corrections.get(key, value) for key, value in source.scheduler_config.items()}
    if distilled and not _has_scheduler_for(distilled.kind, source):
        scheduler_class = _SCHEDULERS[distilled.kind]
        config |= {"clip_sample": False} if distilled.kind == "lcm" else {"timestep_spacing": "trailing"}
    if overrides.prediction_type:
        config["prediction_type"] = overrides.prediction_type
    elif distilled and distilled.predicts_sample:
        config["prediction_type"] = "sample"
    if find_incompatibility(scheduler_class, config):
        scheduler_class = "EulerDiscreteScheduler"
    predicts_v = config.get("prediction_type") == "v_prediction"
    words = [base, distilled and DISTILLATIONS[distilled.kind], _TASKS[task], "(v-prediction)" if predicts_v else ""]
    size = overrides.native_size or _native_size(source)
    return Family(" ".join(filter(None, words)), task, size, defaults, scheduler_class, config, corrections)


def _has_scheduler_for(distillation: str, source: Source) -> bool:
    """A single file has only its family's, and so may a folder that was converted from one."""
    if source.components["unet"].is_checkpoint:
        return False
    is_lcm = source.class_of("scheduler") == "LCMScheduler"
    if distillation == "lcm":
        return is_lcm
    return not is_lcm and source.scheduler_config.get("timestep_spacing") == "trailing"


def _native_size(source: Source) -> tuple[int, int]:
    unet = source.components["unet"]
    sample_size = unet.config.get("sample_size") or 64
    height, width = (sample_size, sample_size) if isinstance(sample_size, int) else sample_size
    # Models saved before diffusers 0.9 often say 32 for 64, and diffusers' pipelines correct it.
    saved_by = [int(part) for part in unet.config.get("_diffusers_version", "0.9").split(".")[:2]]
    if (height < 64 and saved_by < [0, 9]) or is_official_turbo_file(source):
        height = width = 64
    scale = 2 ** (len(decoder_widths(source.components["vae"].config)) - 1)
    return width * scale, height * scale
