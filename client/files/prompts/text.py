"""Decodes a prompt file. The encoding is never guessed, since a wrong guess would silently garble the prompts."""

import codecs
import re
from pathlib import Path

import webencodings

from ...errors import InvalidRequestError

MAX_FILE_BYTES = 64 * 2**20
# A workbook, or UTF-16 with no byte-order mark, may decode without an error. These characters give it away.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08]")


def parse_encoding(name: str) -> webencodings.Encoding:
    """Looks up an encoding by its name on the web, or else by Python's, which also knows cp932, cp850 and others."""
    try:
        encoding = webencodings.lookup(name) or webencodings.Encoding(name, codecs.lookup(name))
        # This fails for the codecs that are not for text, such as hex.
        "a".encode(encoding.codec_info.name)
    except (LookupError, UnicodeError):
        raise ValueError(f"{name!r} is not an encoding; write such as cp1252, cp1251, gbk or shift_jis") from None
    return encoding


def read_text(path: Path, encoding: webencodings.Encoding | None) -> str:
    """Decodes the file by its byte-order mark, or else with `encoding`, or else as UTF-8."""
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise InvalidRequestError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MB; split it")
    encoding = encoding or webencodings.UTF8
    not_text = InvalidRequestError(
        f"{path} is not {encoding.name.upper()} text; name its encoding with --encoding, such as cp1252, cp1251, gbk "
        "or utf-16le,\nor save it as CSV UTF-8, or as UTF-8 text"
    )
    try:
        text, _ = webencodings.decode(content, encoding, errors="strict")
    except UnicodeError:
        raise not_text from None
    if _CONTROL_CHARACTER.search(text):
        raise not_text
    # DOS ends a file with Ctrl-Z, and a file made by joining others has a byte-order mark from each.
    return text.rstrip("\x1a").replace("\ufeff", "")
