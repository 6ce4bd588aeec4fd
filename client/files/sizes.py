"""Reads an image size as people write it, in a flag or in a prompt file."""

import re


def parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,6})\s*[xX\u00d7]\s*(\d{1,6})\s*", text)
    if not match or not int(match[1]) or not int(match[2]):
        raise ValueError(f"{text!r} is not a size; write WIDTHxHEIGHT, such as 512x768")
    return int(match[1]), int(match[2])
