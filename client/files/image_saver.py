"""Names and saves the images of `ops query`."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from ..errors import InvalidRequestError
from ..fields import Values
from ..image_encoding import encode_image, png_with_settings
from ..result import Result
from .image_requests import ImageRequest, split_filename
from .output_files import FORMAT_OF_SUFFIX, OutputPathError, check_writable, image_format_of, write_new, write_over


class ImageSaver:
    """Saves `total` images where `-o` says, which is a file or a folder.

    It overwrites a file only if `-o` names it and there is a single image. With `numbered`, the names in a folder start
    with the image's number. With `with_settings`, a PNG records the settings that generated it.
    """

    def __init__(self, output: str | None, total: int, numbered: bool, with_settings: bool) -> None:
        self._path = Path(output or ".").expanduser()
        self._total = total
        self.is_numbered = numbered
        self._with_settings = with_settings
        self._is_folder = not output or output.endswith(("/", os.sep)) or self._path.is_dir() or not self._path.suffix
        self._format = None if self._is_folder else image_format_of(self._path)
        self.folder = self._path if self._is_folder else self._path.parent
        check_writable(self._path, self._is_folder)

    def set_output_format(self, values: Values, filename: str | None = None) -> None:
        """Makes a request ask for the format that its file's name says. It is an error if it asks for another."""
        if filename and not self._is_folder:
            raise OutputPathError(f"These pictures have names of their own, so -o must be a folder, not {self._path}.")
        file_format = self._format_for(filename)
        if file_format and (requested := values.setdefault("output_format", file_format)) != file_format:
            raise OutputPathError(f"{filename or self._path} is not a name for a {requested} file.")

    def named_path(self, number: int) -> Path | None:
        """Returns the path of the image with this number, if `-o` names a file."""
        if self._is_folder:
            return None
        if self._total == 1:
            return self._path
        return self._path.with_stem(f"{self._path.stem}-{self._padded(number)}")

    def save(self, request: ImageRequest, result: Result) -> Path:
        """Returns the image's path."""
        # A pipeline's hook may have chosen another format than the file's name says.
        file_format = self._format_for(request.filename)
        if file_format not in (None, result.info["output_format"]):
            result = _convert(result, str(file_format))
        content = result.data
        if self._with_settings and result.info["output_format"] == "png":
            content = png_with_settings(result.data, result.settings)
        if path := self.named_path(request.number):
            return write_over(path, content) if self._total == 1 else write_new(path, content)
        path = self.folder / self._name_in_folder(request, result)
        path.parent.mkdir(parents=True, exist_ok=True)
        return write_new(path, content)

    def _format_for(self, filename: str | None) -> str | None:
        if filename:
            return FORMAT_OF_SUFFIX.get(split_filename(filename)[1].lower())
        return self._format

    def _name_in_folder(self, request: ImageRequest, result: Result) -> str:
        suffix = "." + result.info["output_format"].replace("jpeg", "jpg")
        if request.filename:
            stem, own_suffix = split_filename(request.filename)
            return stem + (own_suffix or suffix)
        # The request's own prompt comes first, since `--resume` knows only that one.
        name = f"{prompt_in_name(request.values.get('prompt') or result.info['prompt'])}-{result.info['seed']}{suffix}"
        if self.is_numbered:
            return f"{self._padded(request.number)}-{name}"
        return name

    def _padded(self, number: int) -> str:
        return str(number).zfill(len(str(self._total)))


def require_distinct_filenames(requests: Iterable[ImageRequest]) -> None:
    """With two images of one name, `--resume` would take one for the other."""
    first_by_name: dict[str, ImageRequest] = {}
    for request in requests:
        if not request.filename:
            continue
        stem, suffix = split_filename(request.filename.casefold())
        file_format = FORMAT_OF_SUFFIX.get(suffix) or request.values.get("output_format", "png")
        first = first_by_name.setdefault(f"{stem} {file_format}", request)
        if first is not request:
            raise InvalidRequestError(
                f"{request.location}the picture would be named {request.filename}, as that of "
                f"{first.location.removesuffix(': ')} is; rename one"
            )


def _convert(result: Result, file_format: str) -> Result:
    image = result.image
    if file_format == "jpeg":
        image = image.convert("RGB")
    return Result(encode_image(image, file_format), {**result.info, "output_format": file_format})


def prompt_in_name(prompt: str) -> str:
    """Returns the prompt's first words, as a safe part of a file's name."""
    # The file system's encoding may lack some of the prompt's letters.
    encoding = sys.getfilesystemencoding()
    prompt = prompt.lower().encode(encoding, "replace").decode(encoding)
    return re.sub(r"[\W_]+", "-", prompt)[:48].strip("-") or "picture"
