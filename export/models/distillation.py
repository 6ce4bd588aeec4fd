"""Tells whether a model was distilled to draw in a few steps. A wrong guess spoils every picture, so none is made."""

from typing import NamedTuple

from ..errors import ExportError
from ..settings import DISTILLATIONS, ModelOverrides
from ..sources.names import ModelName, folder_name, lora_name
from ..sources.source import Source
from ..sources.weight_files import read_metadata

_USUAL_STEPS = 4


class Distillation(NamedTuple):
    # One of DISTILLATIONS.
    kind: str
    steps: int
    # SDXL Lightning's model for one step predicts the picture, and not the noise.
    predicts_sample: bool


def detect_distillation(source: Source, overrides: ModelOverrides) -> Distillation | None:
    loras, own = _lora_names(source), _model_names(source)
    kind = overrides.distilled or _named_by(loras) or _stated_by(source) or _named_by(own)
    if not kind:
        _stop_at_hints([*own, *loras], overrides)
    if not kind or kind == "no":
        return None
    names = [name for name in (*loras, *own) if kind in name.hinted_distillations]
    if overrides.distilled:
        names += [*own, *loras]
    steps = next((name.steps for name in names if name.steps), _USUAL_STEPS)
    return Distillation(kind, steps, any("1step_x0" in name.text.lower() for name in names))


def is_official_turbo_file(source: Source) -> bool:
    """SDXL Turbo's own file is for 512 px, though others' Turbo models are for 1024."""
    name = ModelName(source.label)
    is_named = name.distillation == "turbo" and name.is_official
    return source.components["unet"].is_checkpoint and (is_named or _header_says_turbo(source))


def _stated_by(source: Source) -> str | None:
    """In its configs, its tensors or its header."""
    unet = source.components["unet"].config
    if unet.get("time_cond_proj_dim") or source.class_of("scheduler") == "LCMScheduler":
        return "lcm"
    scheduler = source.scheduler_config
    # A model that starts from pure noise has this spacing too, at the usual number of steps.
    is_trailing = scheduler.get("timestep_spacing") == "trailing" and not scheduler.get("rescale_betas_zero_snr")
    is_small_xl = "text_encoder_2" in source.components and unet.get("sample_size") == 64
    if (is_trailing and is_small_xl) or _header_says_turbo(source):
        return "turbo"
    return None


def _header_says_turbo(source: Source) -> bool:
    return "turbo" in source.header.get("modelspec.architecture", "")


def _named_by(names: list[ModelName]) -> str | None:
    by_kind = {name.distillation: name.text for name in names if name.distillation}
    if len(by_kind) > 1:
        flags = " or ".join(f"--distilled {kind}" for kind in by_kind)
        raise ExportError(f"{' and '.join(by_kind.values())} need different schedulers; choose one with {flags}")
    return next(iter(by_kind), None)


def _stop_at_hints(names: list[ModelName], overrides: ModelOverrides) -> None:
    for name in names:
        if kinds := name.hinted_distillations:
            what, flag = f"{DISTILLATIONS[kinds[0]]}, for", kinds[0]
        elif name.hints_at_few_steps and not overrides.steps:
            what, flag = "a model for", "|".join(DISTILLATIONS)
        else:
            continue
        raise ExportError(
            f"Only its name suggests that {name.text} is {what} a few steps and no guidance; "
            f"run `ops export` with --distilled {flag} if it is, or with --distilled no"
        )


def _model_names(source: Source) -> list[ModelName]:
    if source.components["unet"].is_checkpoint:
        return [ModelName(source.label)]
    texts = [source.label, str(source.index.get("_name_or_path", ""))]
    if source.label == source.folder.name:
        texts[0] = folder_name(source.folder)
    return [ModelName(text) for text in texts]


def _lora_names(source: Source) -> list[ModelName]:
    """Of those that may be distillations. kohya counts its pictures in the header of a LoRA that it trained on them."""
    names = []
    for path, strength in source.loras:
        name = lora_name(path)
        if strength > 0 and (name.distillation or "ss_num_train_images" not in read_metadata(path)):
            names.append(name)
    return names
