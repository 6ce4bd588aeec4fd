"""Detects whether a model was distilled to generate in a few steps.

A wrong guess would spoil every image, so where the evidence is only a hint, export stops and asks the user.
"""

from typing import NamedTuple

from ..errors import ExportError
from ..settings import DISTILLATIONS, ModelOverrides
from ..sources.names import ModelName, folder_name, lora_name
from ..sources.source import Source
from ..sources.weight_files import read_metadata

_USUAL_STEPS = 4


class Distillation(NamedTuple):
    """How a model was distilled, and what that means for sampling."""

    # One of DISTILLATIONS.
    kind: str
    steps: int
    # SDXL Lightning's model for one step predicts the image, and not the noise.
    predicts_sample: bool


def detect_distillation(source: Source, overrides: ModelOverrides) -> Distillation | None:
    """Returns the distillation, or None for an ordinary model.

    The user's flag counts first, then the LoRAs' names, the model's configs, and the model's name.
    """
    loras, own = _lora_names(source), _model_names(source)
    kind = overrides.distilled or _named_by(loras) or _stated_by(source) or _named_by(own)
    if not kind:
        _reject_mere_hints([*own, *loras], overrides)
    if not kind or kind == "no":
        return None
    names = [name for name in (*loras, *own) if kind in name.hinted_distillations]
    if overrides.distilled:
        names += [*own, *loras]
    steps = next((name.steps for name in names if name.steps), _USUAL_STEPS)
    return Distillation(kind, steps, any("1step_x0" in name.text.lower() for name in names))


def is_turbo(source: Source, by_flag: bool | None) -> bool:
    """Tells whether a transformer whose configs don't say so was distilled. `by_flag` is what `--distilled` says."""
    if by_flag is not None:
        return by_flag
    own = _model_names(source)
    if any({"large", "turbo"} <= set(name.words) for name in own):
        return True
    _reject_mere_hints([*own, *_lora_names(source)], ModelOverrides())
    return False


def is_official_turbo_file(source: Source) -> bool:
    """Tells whether this is Stability's own Turbo checkpoint, which is for 512 px. Others' are for 1024."""
    name = ModelName(source.label)
    is_named = name.distillation == "turbo" and name.is_official
    return source.components["unet"].is_checkpoint and (is_named or _header_says_turbo(source))


def _stated_by(source: Source) -> str | None:
    """Returns the distillation that the model's configs, tensors or header state."""
    unet = source.components["unet"].config
    if unet.get("time_cond_proj_dim") or source.class_of("scheduler") == "LCMScheduler":
        return "lcm"
    scheduler = source.scheduler_config
    # A model that starts from pure noise has this spacing too, at the usual number of steps.
    is_trailing = scheduler.get("timestep_spacing") == "trailing" and not scheduler.get("rescale_betas_zero_snr")
    is_small_xl = source.is_sdxl and unet.get("sample_size") == 64
    if (is_trailing and is_small_xl) or _header_says_turbo(source):
        return "turbo"
    return None


def _header_says_turbo(source: Source) -> bool:
    return "turbo" in source.header.get("modelspec.architecture", "")


def _named_by(names: list[ModelName]) -> str | None:
    """Returns the distillation that these names state beyond doubt. Raises ExportError if they disagree."""
    by_kind = {name.distillation: name.text for name in names if name.distillation}
    if len(by_kind) > 1:
        flags = " or ".join(f"--distilled {kind}" for kind in by_kind)
        raise ExportError(f"{' and '.join(by_kind.values())} need different schedulers; choose one with {flags}")
    return next(iter(by_kind), None)


def _reject_mere_hints(names: list[ModelName], overrides: ModelOverrides) -> None:
    """Raises ExportError if a name hints at a distillation, to make the user say whether it is one."""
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
    """Returns the names that the model goes by: its file's or folder's, and the one in its config."""
    if source.components[source.denoiser].is_checkpoint:
        return [ModelName(source.label)]
    texts = [source.label, str(source.index.get("_name_or_path", ""))]
    if source.label == source.folder.name:
        texts[0] = folder_name(source.folder)
    return [ModelName(text) for text in texts]


def _lora_names(source: Source) -> list[ModelName]:
    """Returns the names of the LoRAs that may be distillations.

    One that kohya trained on images is not, and kohya records the number of those images in the header.
    """
    names = []
    for path, strength in source.loras:
        name = lora_name(path)
        if strength > 0 and (name.distillation or "ss_num_train_images" not in read_metadata(path)):
            names.append(name)
    return names
