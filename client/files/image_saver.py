"""Names and saves the images of `ops query`."""

import io
import json
import os
import re
import sys
from pathlib import Path

from PIL.PngImagePlugin import putchunk

from ..fields import Values
from ..image_encoding import encode_image
from ..result import Result
from .output_files import OutputPathError, check_writable, image_format_of, write_new, write_over

# These keys of `info` say how one request went, and are not needed to generate its image again.
_NOT_SETTINGS = (
    "timings",
    "device_seconds",
    "predicted_seconds",
    "rows_a_call",
    "output_encoding",
    "drawn_size",
    "region",
    "version",
)
# The signature and the chunk IHDR, which must come first.
_PNG_HEADER_BYTES = 33


class ImageSaver:
    """Saves `total` images where `-o` says, which is a file or a folder.

    It overwrites a file only if `-o` names it and there is a single image. With `numbered`, the names in a folder start
    with the image's number. With `with_settings`, a PNG records the settings that generated it.
    """

    def __init__(self, output: str | None, total: int, numbered: bool, with_settings: bool) -> None:
        self._path = Path(output or ".").expanduser()
        self._total = total
        self._numbered = numbered
        self._with_settings = with_settings
        self._is_folder = not output or output.endswith(("/", os.sep)) or self._path.is_dir() or not self._path.suffix
        self._format = None if self._is_folder else image_format_of(self._path)
        check_writable(self._path, self._is_folder)

    def set_output_format(self, values: Values) -> None:
        """Makes a request ask for the format of the file that `-o` names. It is an error if it asks for another."""
        if not self._format:
            return
        requested = values.setdefault("output_format", self._format)
        if requested != self._format:
            raise OutputPathError(f"{self._path} is not a name for a {requested} file.")

    def save(self, number: int, result: Result) -> Path:
        """Saves the image with this number, counted from 1, and returns its path."""
        # A pipeline's hook may have chosen another format than the file's name says.
        if self._format not in (None, result.info["output_format"]):
            result = _convert(result, str(self._format))
        content = result.data
        if self._with_settings and result.info["output_format"] == "png":
            content = _png_with_settings(result)
        padded_number = str(number).zfill(len(str(self._total)))
        if self._is_folder:
            name = _name_from_prompt(result)
            if self._numbered:
                name = f"{padded_number}-{name}"
            return write_new(self._path / name, content)
        if self._total == 1:
            return write_over(self._path, content)
        return write_new(self._path.with_stem(f"{self._path.stem}-{padded_number}"), content)


def _png_with_settings(result: Result) -> bytes:
    """Returns the PNG with the settings that generate it again, as JSON in the text chunk `parameters`."""
    settings = {key: value for key, value in result.info.items() if key not in _NOT_SETTINGS}
    if result.info.get("region"):
        # They are the photo's own size, which is too large to ask for.
        del settings["width"], settings["height"]
    chunk = io.BytesIO()
    putchunk(chunk, b"tEXt", b"parameters\0" + json.dumps(settings).encode())
    # Not saved again, which would take seconds for a big photo.
    return result.data[:_PNG_HEADER_BYTES] + chunk.getvalue() + result.data[_PNG_HEADER_BYTES:]


def _convert(result: Result, file_format: str) -> Result:
    image = result.image
    if file_format == "jpeg":
        image = image.convert("RGB")
    return Result(encode_image(image, file_format), {**result.info, "output_format": file_format})


def _name_from_prompt(result: Result) -> str:
    """Returns a safe file name made of the prompt's first words and the seed."""
    # The file system's encoding may lack some of the prompt's letters.
    encoding = sys.getfilesystemencoding()
    prompt = result.info["prompt"].lower().encode(encoding, "replace").decode(encoding)
    words = re.sub(r"[\W_]+", "-", prompt)[:48].strip("-") or "picture"
    suffix = result.info["output_format"]
    if suffix == "jpeg":
        suffix = "jpg"
    return f"{words}-{result.info['seed']}.{suffix}"
