"""Writes and reads WebUI's settings text: the prompt, the negative prompt, and a last line of `Label: value` pairs."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_NEGATIVE = "Negative prompt:"
# Readers split the text at a line that starts with either of these.
_LABEL_AT_LINE_START = re.compile(r"^([^\S\n]*(?:Negative prompt|Steps)):", re.MULTILINE)
# The lengths are bounded, so that no text can make the search slow.
_PAIR = re.compile(r'(?:^|,) ?(\w[\w /-]{0,80}): ("(?:[^"\\]|\\.){0,20000}"|[^,]*)')
_SIZE = re.compile(r"(\d+)x(\d+)")
# A last line with fewer is part of a prompt.
_LEAST_PAIRS = 3


def write_infotext(prompt: str, negative_prompt: str, settings: Mapping[str, Any]) -> str:
    """A setting that is None is left out."""
    lines = [_as_plain_text(prompt)]
    if negative_prompt:
        lines.append(f"{_NEGATIVE} {_as_plain_text(negative_prompt)}")
    lines.append(", ".join(f"{label}: {_as_value(value)}" for label, value in settings.items() if value is not None))
    return "\n".join(lines).strip()


def read_infotext(text: str) -> dict[str, str]:
    """Returns each value by its label. As in WebUI, a size becomes two, such as `Size-1` and `Size-2`."""
    prompts, _, last_line = text.strip().rpartition("\n")
    pairs = _PAIR.findall(last_line)
    if len(pairs) < _LEAST_PAIRS:
        prompts, pairs = text, []
    prompt, _, negative_prompt = f"\n{prompts}".partition(f"\n{_NEGATIVE}")
    values: dict[str, str] = {}
    for label, value in pairs:
        if value.startswith('"'):
            with suppress(ValueError):
                value = json.loads(value)
        if size := _SIZE.fullmatch(value):
            values |= {f"{label}-1": size[1], f"{label}-2": size[2]}
        else:
            values[label] = value
    return {**values, "Prompt": prompt.strip(), "Negative prompt": negative_prompt.strip()}


def _as_plain_text(prompt: str) -> str:
    """Keeps a line of a prompt from being read as a label. To CLIP, the added space makes no difference."""
    return _LABEL_AT_LINE_START.sub(r"\1 :", prompt)


def _as_value(value: Any) -> str:
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return json.dumps(text, ensure_ascii=False) if re.search('[,:\n"]', text) else text
