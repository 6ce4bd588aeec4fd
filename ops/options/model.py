"""Export's flags about the model: where it comes from, what is added to it, and what detection can't tell."""

import re
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Any

import click

from ...client.fields import FIELDS, SCHEDULERS
from ...client.files.sizes import parse_size
from ...export.settings import DISTILLATIONS, ModelOverrides, SourceOptions
from .inputs import Command, add_options

DEFAULT_MODEL = "stable-diffusion-v1-5/stable-diffusion-v1-5"
LARGEST_SIDE = 4096
_LARGEST_SCALE = 100


def parse_lora(text: str) -> tuple[Path, float]:
    """Parses `FILE[:SCALE]`, where FILE may also be a folder."""
    path, scale = _split_path(text)
    if not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)", scale or "1") or abs(float(scale or 1)) > _LARGEST_SCALE:
        raise ValueError(f"the scale must be a number from -{_LARGEST_SCALE} to {_LARGEST_SCALE}, not {scale!r}")
    if not path.is_dir():
        path = _existing(path)
    return path, float(scale or 1)


def parse_embedding(text: str) -> tuple[Path, str | None]:
    """Parses `FILE[:WORD]`."""
    path, word = _split_path(text)
    return _existing(path), word.strip() or None


def parse_native_size(text: str) -> tuple[int, int]:
    size = parse_size(text)
    if any(side % 8 or side > LARGEST_SIDE for side in size):
        raise ValueError(f"each side must be a multiple of 8, up to {LARGEST_SIDE}")
    return size


def default_for(name: str) -> Callable[[str], str | float]:
    """Returns a parser for the default of that input. It checks the value as a request's would be checked."""
    field = FIELDS[name]

    def parse(text: str) -> str | float:
        if field.bounds:
            if field.bounds[0] <= float(text) <= field.bounds[1]:
                return float(text)
        # Python reads an argument's stray bytes as surrogates.
        elif len(text) <= field.max_characters and not re.search("[\ud800-\udfff]", text):
            return text
        raise ValueError(f"it must be {field.allowed}")

    return parse


_FLAGS = [
    click.option(
        "--model",
        metavar="M",
        default=DEFAULT_MODEL,
        show_default=True,
        help="A Hugging Face id, a diffusers folder, a .safetensors checkpoint, `demo` or `demo-transformer`.",
    ),
    click.option(
        "--config",
        metavar="DIR",
        help="For a checkpoint: a diffusers folder or id with its configs, and any parts that it lacks.",
    ),
    click.option("--revision", metavar="REF", help="For a Hugging Face id: the branch, tag or commit."),
    click.option(
        "--variant", type=click.Choice(["fp16", "bf16"]), help="Take these smaller weights, where there are both."
    ),
    click.option(
        "--allow-pickle", is_flag=True, help="Read .ckpt, .pt and .bin files too. Only their tensors are read."
    ),
    click.option(
        "--vae", metavar="M", help="Another VAE: an id, folder or file. A tiny one is much faster, and less exact."
    ),
    click.option(
        "--lora",
        "loras",
        type=parse_lora,
        multiple=True,
        metavar="FILE[:SCALE]",
        help="Fuse a LoRA: its file, or the folder that its trainer wrote. Repeatable.",
    ),
    click.option(
        "--embedding",
        "embeddings",
        type=parse_embedding,
        multiple=True,
        metavar="FILE[:WORD]",
        help="Add a textual inversion, by default under its trained word or its file's name. Repeatable.",
    ),
    click.option(
        "--controlnet", metavar="M", help="A ControlNet, for requests with a control image: an id, folder or file."
    ),
    click.option(
        "--clip-skip",
        type=click.IntRange(1),
        default=1,
        metavar="N",
        help="Read the text encoder's Nth layer from the end, as model sites count.",
    ),
    click.option(
        "--safety-checker/--no-safety-checker", default=True, help="Screen pictures, if the model ships a checker."
    ),
    click.option("--t5/--no-t5", default=True, help="Without T5, SD 3 or 3.5 is 9.5 GB smaller, and spells less well."),
    click.option("--distilled", type=click.Choice([*DISTILLATIONS, "no"]), help="Whether it is a model for few steps."),
    click.option(
        "--prediction-type", type=click.Choice(["epsilon", "v_prediction", "sample"]), help="What the UNet predicts."
    ),
    click.option(
        "--native-size", type=parse_native_size, metavar="WxH", help="The size that it was trained at: the default."
    ),
    click.option("--steps", type=click.IntRange(1, 500), metavar="N", help="The default steps."),
    click.option("--guidance-scale", type=default_for("guidance_scale"), metavar="G", help="The default guidance."),
    click.option("--scheduler", type=click.Choice(SCHEDULERS), help="The default scheduler."),
    click.option(
        "--prompt", type=default_for("prompt"), metavar="TEXT", help="The default prompt, so that a photo is enough."
    ),
    click.option(
        "--negative-prompt", type=default_for("negative_prompt"), metavar="TEXT", help="The default negative prompt."
    ),
    click.option(
        "--strength", type=default_for("strength"), metavar="S", help="The default strength, with a mask or without."
    ),
    click.option("--hires", is_flag=True, help="By default, draw an image well past the native size in two passes."),
]


def model_options(command: Command) -> Command:
    """Adds these flags to a command, which gets them as `model`, `source_options` and `overrides`."""

    @wraps(command)
    def gathered(**flags: Any) -> None:
        command(**gather_flags(flags))

    return add_options(gathered, _FLAGS)


def gather_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns a command's arguments, with the fields of `SourceOptions` and `ModelOverrides` gathered into those."""
    source_options = {field.name: flags.pop(field.name) for field in fields(SourceOptions)}
    overrides = {field.name: flags.pop(field.name) for field in fields(ModelOverrides)}
    return {**flags, "source_options": SourceOptions(**source_options), "overrides": ModelOverrides(**overrides)}


def _split_path(text: str) -> tuple[Path, str]:
    """Splits `FILE:REST`. A file's own name may hold a colon, so the longest path that exists is taken."""
    colons = [index for index, letter in enumerate(text) if letter == ":"]
    for end in [len(text), *reversed(colons)]:
        if end and (path := Path(text[:end]).expanduser()).exists():
            return path, text[end + 1 :]
    return Path(text), ""


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return path
