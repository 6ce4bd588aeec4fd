"""Where `ops query` and `ops demo` put their pictures."""

import io
import itertools
import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import click
from PIL.PngImagePlugin import PngInfo

from .. import Result, SdtritonError
from ..fields import Values

_FORMAT_OF_SUFFIX = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}


class Destination:
    """What `-o` means. The only file that is ever overwritten is one that it names, for a single picture."""

    def __init__(self, output: str | None, total: int, numbered: bool, with_settings: bool) -> None:
        self._path = Path(output or ".").expanduser()
        self._total = total
        self._numbered = numbered
        self._with_settings = with_settings
        self._is_folder = not output or output.endswith(("/", os.sep)) or self._path.is_dir() or not self._path.suffix
        self._format = None if self._is_folder else format_of(self._path)
        check_writable(self._path, self._is_folder)

    def settle_format(self, values: Values) -> None:
        if self._format and values.setdefault("output_format", self._format) != self._format:
            raise click.UsageError(f"{self._path} is not a name for a {values['output_format']} file.")

    def save(self, number: int, result: Result) -> Path:
        content = result.data
        if self._with_settings:
            content = _with_settings(result)
        counter = str(number).zfill(len(str(self._total)))
        if self._is_folder:
            prefix = f"{counter}-" if self._numbered else ""
            return write_beside(self._path / (prefix + _name_after_prompt(result)), content)
        if self._total == 1:
            return write_over(self._path, content)
        return write_beside(self._path.with_stem(f"{self._path.stem}-{counter}"), content)


def format_of(path: Path) -> str:
    if path.suffix.lower() not in _FORMAT_OF_SUFFIX:
        raise click.UsageError(f"{path} must end in one of {', '.join(_FORMAT_OF_SUFFIX)}.")
    return _FORMAT_OF_SUFFIX[path.suffix.lower()]


def check_writable(path: Path, is_folder: bool = False) -> None:
    """Before the work, so that no picture is made only to be lost."""
    folder = path if is_folder else path.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise click.UsageError(f"Can't make the folder {folder} ({error.strerror}); pass another -o.") from error
    if not os.access(folder, os.W_OK) or (path.is_file() and not os.access(path, os.W_OK)):
        raise click.UsageError(f"Can't write to {path}; pass another -o.")


def _with_settings(result: Result) -> bytes:
    """The picture's file. A PNG also gets the settings that make it again, as JSON in the text chunk `parameters`."""
    if result.info["output_format"] != "png":
        return result.data
    of_the_moment = ("timings", "predicted_seconds", "rows_a_call", "output_encoding")
    settings = {key: value for key, value in result.info.items() if key not in of_the_moment}
    text = PngInfo()
    text.add_text("parameters", json.dumps(settings))
    file = io.BytesIO()
    result.image.save(file, "PNG", pnginfo=text)
    return file.getvalue()


def _name_after_prompt(result: Result) -> str:
    encoding = sys.getfilesystemencoding()
    prompt = result.info["prompt"].lower().encode(encoding, "replace").decode(encoding)
    words = re.sub(r"[\W_]+", "-", prompt)[:48].strip("-") or "picture"
    suffix = "jpg" if result.info["output_format"] == "jpeg" else result.info["output_format"]
    return f"{words}-{result.info['seed']}.{suffix}"


def write_beside(path: Path, content: bytes) -> Path:
    """Writes `path`, or if that exists, the first free name like it."""
    stem = path.stem
    names = (path.with_stem(f"{stem}-{number}") for number in itertools.count(2))
    while True:
        try:
            with path.open("xb") as file:
                file.write(content)
        except FileExistsError:
            path = next(names)
        except OSError as error:
            with suppress(OSError):
                path.unlink()
            raise SdtritonError(f"Can't save in {path.parent} ({error.strerror}); pass another -o") from error
        else:
            return path


def write_over(path: Path, content: bytes) -> Path:
    """Replaces `path` whole or not at all."""
    target = path.resolve()
    write_beside(target.with_name(".sdtriton.partial"), content).replace(target)
    return path
