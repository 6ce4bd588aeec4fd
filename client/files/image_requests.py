"""Turns the prompts and photos of `ops query` into one request for each image."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..fields import Values
from .output_files import FORMAT_OF_SUFFIX
from .photo_folder import list_photos
from .prompts import PromptEntry


@dataclass(frozen=True)
class ImageRequest:
    """One image to generate."""

    # Counted from 1, across all prompts.
    number: int
    # Its line in the prompt file, if there is one.
    line: int | None
    values: Values
    # Where the user has named it: its path in the output folder, which may lack a suffix.
    filename: str | None = None
    # Where it is in the user's files, to start a message with.
    location: str = ""


def entries_for_photos(folder: Path, prompt: str | None) -> list[PromptEntry]:
    """Each picture is named after its photo. Of `cat.jpg` and `cat.heic`, they are `cat-jpg` and `cat-heic`."""
    photos = list_photos(folder)
    # Windows and macOS ignore case in names.
    stems = Counter(photo.stem.casefold() for photo in photos)
    entries = []
    for photo in photos:
        name = photo.stem
        # A name that still ends as an image's does, as that of `cat.png.jpg`, would choose the format.
        if stems[name.casefold()] > 1 or Path(name).suffix.lower() in FORMAT_OF_SUFFIX:
            name += photo.suffix.replace(".", "-")
        entries.append(PromptEntry(None, {"prompt": prompt, "init_image": photo}, name))
    return entries


def expand_requests(
    entries: list[PromptEntry], shared_inputs: Values, count: int, prompt_file: Path | None = None
) -> Iterator[ImageRequest]:
    """Yields `count` requests for each entry, with rising seeds. An entry's own inputs override the shared ones."""
    for entry_index, entry in enumerate(entries):
        # Jobs that run at once can't have the same id, so an id that several would share gets their numbers.
        is_job_id_shared = count > 1 or ("job_id" not in entry.values and len(entries) > 1)
        for copy in range(count):
            number = entry_index * count + copy + 1
            values = shared_inputs | entry.values
            if values.get("seed", -1) >= 0:
                values["seed"] += copy
            if "job_id" in values and is_job_id_shared:
                values["job_id"] = f"{values['job_id']}-{number}"
            filename = entry.filename
            if filename and count > 1:
                stem, suffix = split_filename(filename)
                filename = f"{stem}-{copy + 1}{suffix}"
            yield ImageRequest(number, entry.line, values, filename, locate(entry, prompt_file))


def split_filename(filename: str) -> tuple[str, str]:
    """Splits off the suffix only if it names a format that images are saved in, so `v1.2` has none."""
    suffix = PurePosixPath(filename).suffix
    if suffix.lower() in FORMAT_OF_SUFFIX:
        return filename.removesuffix(suffix), suffix
    return filename, ""


def locate(entry: PromptEntry, prompt_file: Path | None) -> str:
    if entry.line:
        return f"{prompt_file}, line {entry.line}: "
    if entry.filename:
        return f"{entry.values['init_image']}: "
    return ""
