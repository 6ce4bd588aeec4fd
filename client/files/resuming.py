"""Finds out which images an earlier run of `ops query` has saved, by their files' names alone."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from .image_requests import ImageRequest, split_filename
from .image_saver import ImageSaver, prompt_in_name
from .output_files import FORMAT_OF_SUFFIX

# As ImageSaver names an image after its prompt: any number in a prompt file, the prompt's words and the seed.
_PLAIN_NAME = re.compile(r"(.+)-(\d+)")
_NUMBERED_NAME = re.compile(r"(\d+)-(.+)-(\d+)")


class SavedImages:
    """Call `has` once for each request, in order."""

    def __init__(self, saver: ImageSaver) -> None:
        self._saver = saver
        # By the image's number, or None where names have none: how many files have each prompt's words and seed.
        self._by_number: dict[int | None, Counter[tuple[str, int]]] = defaultdict(Counter)
        for path in saver.folder.iterdir():
            if path.suffix.lower() not in FORMAT_OF_SUFFIX or not _is_saved(path):
                continue
            if saver.is_numbered and (name := _NUMBERED_NAME.fullmatch(path.stem)):
                self._by_number[int(name[1])][name[2], int(name[3])] += 1
            elif name := _PLAIN_NAME.fullmatch(path.stem):
                self._by_number[None][name[1], int(name[2])] += 1

    def has(self, request: ImageRequest) -> bool:
        if request.filename:
            return any(map(_is_saved, self._paths_for(request, request.filename)))
        if path := self._saver.named_path(request.number):
            return _is_saved(path)
        return self._take_match(request)

    def _paths_for(self, request: ImageRequest, filename: str) -> list[Path]:
        if split_filename(filename)[1]:
            return [self._saver.folder / filename]
        # Unless the request chooses the format, a hook may.
        asked = request.values.get("output_format")
        suffixes = [suffix for suffix, each in FORMAT_OF_SUFFIX.items() if asked in (None, each)]
        return [self._saver.folder / f"{filename}{suffix}" for suffix in suffixes]

    def _take_match(self, request: ImageRequest) -> bool:
        """A file stands for one request only. With a random seed, or the pipeline's own prompt, any will do."""
        files = self._by_number[request.number if self._saver.is_numbered else None]
        prompt, seed = request.values.get("prompt"), request.values.get("seed", -1)
        words = prompt and prompt_in_name(prompt)
        if words and seed >= 0:
            match = (words, seed) if (words, seed) in files else None
        else:
            match = next((each for each in files if each[0] == (words or each[0]) and seed in (-1, each[1])), None)
        if match:
            files[match] -= 1
            if not files[match]:
                del files[match]
        return match is not None


def _is_saved(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0
