"""Reads which LoRAs a request asks for: from its `loras` input, and from AUTOMATIC1111's tags in its prompt."""

import re

from .errors import InvalidRequestError

# It is a file's name too, so it has no slash and no leading dot.
NAME_PATTERN = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")
NAME_RULE = "up to 100 letters, digits, dots, hyphens and underscores, not starting with a dot or a hyphen"
MAX_SCALE = 100
MAX_LORAS = 32
_SCALE = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?")
_TAG = re.compile(r"<(?:lora|lyco):([^<>]*)>")

# Each LoRA's scale, by its name, in the order given.
Selection = dict[str, float]


def parse_loras(text: str) -> Selection:
    """Parses `NAME[:SCALE]`, separated by commas."""
    return _parse_all("loras", [entry for entry in text.split(",") if entry.strip()])


def format_loras(selection: Selection) -> str:
    """The inverse of `parse_loras`."""
    return ",".join(f"{name}:{str(scale).removesuffix('.0')}" for name, scale in selection.items())


def select_loras(loras: str, prompt: str) -> Selection:
    """Returns the LoRAs of both inputs. One that both name counts once, so that `info` can be sent back as it is."""
    selection = parse_loras(loras)
    for name, scale in _parse_all("prompt", _TAG.findall(prompt)).items():
        if selection.setdefault(name, scale) != scale:
            raise InvalidRequestError(f"loras has {name} at one scale, and the prompt's tag at another; give it once")
    return selection


def without_tags(prompt: str) -> str:
    return _TAG.sub("", prompt)


def _parse_all(input_name: str, entries: list[str]) -> Selection:
    if len(entries) > MAX_LORAS:
        raise InvalidRequestError(f"{input_name} may name at most {MAX_LORAS} LoRAs, not {len(entries)}")
    selection: Selection = {}
    for entry in entries:
        name, has_scale, scale = (part.strip() for part in entry.partition(":"))
        if not NAME_PATTERN.fullmatch(name):
            raise InvalidRequestError(f"{input_name} has {name[:40]!r} for a LoRA's name, which is {NAME_RULE}")
        if not has_scale:
            scale = "1"
        if not _SCALE.fullmatch(scale) or abs(float(scale)) > MAX_SCALE:
            raise InvalidRequestError(
                f"{input_name} must give {name} one scale, from -{MAX_SCALE} to {MAX_SCALE}, not {scale[:40]!r}"
            )
        if name in selection:
            raise InvalidRequestError(f"{input_name} has the LoRA {name} twice; give it once")
        selection[name] = float(scale)
    return selection
