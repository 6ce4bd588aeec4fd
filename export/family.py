"""Tells a model's family, and from that its defaults and its scheduler. What it can't tell, export's flags say."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from ..pipeline.models.architecture import INPAINTING, INSTRUCT, PLAIN
from ..pipeline.spec.manifest import Defaults
from .settings import DISTILLATIONS, Overrides
from .sources.source import Config, Source, decoder_widths

_SCHEDULERS = {"turbo": "EulerAncestralDiscreteScheduler", "lightning": "EulerDiscreteScheduler", "lcm": "LCMScheduler"}
_TASKS = {PLAIN: "", INPAINTING: "inpainting", INSTRUCT: "InstructPix2Pix"}
# What diffusers' pipelines for SD 1.x and 2.x force on the scheduler that they are loaded with.
_CORRECTIONS = {"steps_offset": 1, "clip_sample": False}
# Only the makers' own names count for a LoRA, since one called `lightning` may well draw lightning.
_LORA_NAMES = {"lcm": r"lcm[-_]lora", "lightning": r"lightning_\d+step"}


class Family(NamedTuple):
    title: str
    task: str
    native_size: tuple[int, int]
    defaults: Defaults
    scheduler_class: str
    # Only the keys that are set.
    scheduler_config: Config
    scheduler_corrections: Config


def detect_family(source: Source, overrides: Overrides | None = None) -> Family:
    overrides, unet = overrides or Overrides(), source.parts["unet"].config
    is_xl = "text_encoder_2" in source.parts
    base = "SDXL" if is_xl else "SD 2.x" if unet.get("use_linear_projection") else "SD 1.x"
    extra_channels = unet.get("in_channels", 4) - (latents := source.parts["vae"].config.get("latent_channels", 4))
    task = {0: PLAIN, latents: INSTRUCT}.get(extra_channels, INPAINTING)
    names = " ".join([source.label, *(path.name for path, _ in source.loras)]).lower()
    distilled, is_own = _distillation(source, overrides.distilled)

    defaults = Defaults(guidance_scale=5.0 if is_xl else 7.5)
    if is_xl and task == INPAINTING:
        # At 1 it leaves the repainted part duller than the rest.
        defaults = replace(defaults, strength_with_mask=0.99)
    if distilled:
        steps = re.search(r"(?<!\d)([1-8])[-_]?step", names)
        defaults = replace(defaults, steps=int(steps[1]) if steps else 4, guidance_scale=1.0)
    if unet.get("time_cond_proj_dim"):
        defaults = replace(defaults, guidance_scale=8.0)
    chosen: dict[str, Any] = {name: getattr(overrides, name) for name in ("steps", "guidance_scale", "scheduler")}
    defaults = replace(defaults, **{name: value for name, value in chosen.items() if value is not None})

    corrections = {} if is_xl or task == INSTRUCT or unet.get("time_cond_proj_dim") else _CORRECTIONS
    scheduler_class = source.class_of("scheduler") or ""
    config: Config = {key: corrections.get(key, value) for key, value in source.scheduler_config.items()}
    if distilled and not is_own:
        scheduler_class = _SCHEDULERS[distilled]
        config |= {"clip_sample": False} if distilled == "lcm" else {"timestep_spacing": "trailing"}
    if overrides.prediction_type:
        config["prediction_type"] = overrides.prediction_type
    elif "1step_x0" in names:
        config["prediction_type"] = "sample"
    predicts_v = config.get("prediction_type") == "v_prediction"
    words = [base, DISTILLATIONS.get(distilled or ""), _TASKS[task], "(v-prediction)" if predicts_v else ""]
    size = overrides.native_size or _native_size(source)
    return Family(" ".join(filter(None, words)), task, size, defaults, scheduler_class, config, corrections)


def _distillation(source: Source, stated: str | None) -> tuple[str | None, bool]:
    """Which it has had, if any, and whether the source's scheduler was made for that."""
    unet, own = source.parts["unet"], None
    name = f"{source.label} {str(source.index.get('_name_or_path', '')).rpartition('/')[2]}".lower()
    if unet.config.get("time_cond_proj_dim") or source.class_of("scheduler") == "LCMScheduler":
        own = "lcm"
    elif named := [kind for kind in DISTILLATIONS if kind in name]:
        own = named[0]
    elif source.scheduler_config.get("timestep_spacing") == "trailing" and "text_encoder_2" in source.parts:
        own = "turbo" if unet.config.get("sample_size") == 64 else None
    # A LoRA's folder counts too, since diffusers gives them all one file name.
    loras = [f"{path.absolute().parent.name}/{path.name}".lower() for path, scale in source.loras if scale]
    added = [kind for kind, pattern in _LORA_NAMES.items() if any(re.search(pattern, lora) for lora in loras)]
    kind = stated or (added[0] if added else own)
    return None if kind == "no" else kind, kind == own and not unet.is_checkpoint


def _native_size(source: Source) -> tuple[int, int]:
    unet = source.parts["unet"]
    sample_size = unet.config.get("sample_size") or 64
    height, width = (sample_size, sample_size) if isinstance(sample_size, int) else sample_size
    # Models saved before diffusers 0.9 often say 32 for 64, and diffusers' pipelines correct it.
    saved_by = [int(part) for part in unet.config.get("_diffusers_version", "0.9").split(".")[:2]]
    # SDXL Turbo's own file is for 512 px, though others' Turbo models are for 1024.
    if (height < 64 and saved_by < [0, 9]) or (unet.is_checkpoint and source.label.startswith("sd_xl_turbo")):
        height = width = 64
    scale = 2 ** (len(decoder_widths(source.parts["vae"].config)) - 1)
    return width * scale, height * scale
