"""Export's flags about the model: where it comes from, what is added to it, and what detection can't tell."""

import re
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Any

import click

from ...client.fields import FIELDS, SCHEDULERS
from ...client.files.sizes import parse_size
from ...export.settings import DISTILLATIONS, ModelOverrides, SourceOptions
from .inputs import Command

DEFAULT_MODEL = "stable-diffusion-v1-5/stable-diffusion-v1-5"
LARGEST_SIDE = 4096
_LARGEST_SCALE = 100


def parse_lora(text: str) -> tuple[Path, float]:
    path, scale = _split(text)
    if not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)", scale or "1") or abs(float(scale or 1)) > _LARGEST_SCALE:
        raise ValueError(f"the scale must be a number from -{_LARGEST_SCALE} to {_LARGEST_SCALE}, not {scale!r}")
    if not path.is_dir():
        path = _existing(path)
    return path, float(scale or 1)


def parse_embedding(text: str) -> tuple[Path, str | None]:
    path, word = _split(text)
    return _existing(path), word.strip() or None


def parse_native_size(text: str) -> tuple[int, int]:
    size = parse_size(text)
    if any(side % 8 or side > LARGEST_SIDE for side in size):
        raise ValueError(f"each side must be a multiple of 8, up to {LARGEST_SIDE}")
    return size


def parse_guidance(text: str) -> float:
    field, scale = FIELDS["guidance_scale"], float(text)
    if field.bounds and not field.bounds[0] <= scale <= field.bounds[1]:
        raise ValueError(f"it must be {field.allowed}")
    return scale


def _flag(*names: str, text: str, **settings: Any) -> Any:
    return click.option(*names, help=text, **settings)


_FLAGS = [
    _flag(
        "--model",
        metavar="M",
        default=DEFAULT_MODEL,
        show_default=True,
        text="A Hugging Face id, a diffusers folder, a .safetensors checkpoint or `demo`.",
    ),
    _flag("--config", metavar="DIR", text="For a checkpoint: a diffusers folder or id with its configs and tokenizer."),
    _flag("--revision", metavar="REF", text="For a Hugging Face id: the branch, tag or commit."),
    _flag("--variant", type=click.Choice(["fp16", "bf16"]), text="Take these smaller weights, where there are both."),
    _flag("--allow-pickle", is_flag=True, text="Read .ckpt, .pt and .bin files too. Only their tensors are read."),
    _flag("--vae", metavar="M", text="Another VAE: an id, folder or file. A tiny one is much faster, and less exact."),
    _flag(
        "--lora",
        "loras",
        type=parse_lora,
        multiple=True,
        metavar="FILE[:SCALE]",
        text="Fuse a LoRA: its file, or the folder that its trainer wrote. Repeatable.",
    ),
    _flag(
        "--embedding",
        "embeddings",
        type=parse_embedding,
        multiple=True,
        metavar="FILE[:WORD]",
        text="Add a textual inversion, by default under its trained word or its file's name. Repeatable.",
    ),
    _flag("--controlnet", metavar="M", text="A ControlNet, for requests with a control image: an id, folder or file."),
    _flag(
        "--clip-skip",
        type=click.IntRange(1),
        default=1,
        metavar="N",
        text="Read the text encoder's Nth layer from the end, as model sites count.",
    ),
    _flag("--safety-checker/--no-safety-checker", default=True, text="Screen pictures, if the model ships a checker."),
    _flag("--distilled", type=click.Choice([*DISTILLATIONS, "no"]), text="Whether it is a model for few steps."),
    _flag(
        "--prediction-type", type=click.Choice(["epsilon", "v_prediction", "sample"]), text="What the UNet predicts."
    ),
    _flag("--native-size", type=parse_native_size, metavar="WxH", text="The size that it was trained at: the default."),
    _flag("--steps", type=click.IntRange(1, 500), metavar="N", text="The default steps."),
    _flag("--guidance-scale", type=parse_guidance, metavar="G", text="The default guidance."),
    _flag("--scheduler", type=click.Choice(SCHEDULERS), text="The default scheduler."),
]


def model_options(command: Command) -> Command:
    """The command gets `model`, `source_options` and `overrides`."""

    @wraps(command)
    def gathered(**flags: Any) -> None:
        command(**gather_flags(flags))

    for flag in reversed(_FLAGS):
        flag(gathered)
    return gathered


def gather_flags(flags: dict[str, Any]) -> dict[str, Any]:
    source_options, overrides = (
        {each.name: flags.pop(each.name) for each in fields(kind)} for kind in (SourceOptions, ModelOverrides)
    )
    return {**flags, "source_options": SourceOptions(**source_options), "overrides": ModelOverrides(**overrides)}


def _split(text: str) -> tuple[Path, str]:
    """A file's own name may hold a colon."""
    for cut in (len(text), *(match.start() for match in reversed(list(re.finditer(":", text))))):
        if text[:cut] and (path := Path(text[:cut]).expanduser()).exists():
            return path, text[cut + 1 :]
    return Path(text), ""


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return path
