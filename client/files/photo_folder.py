"""Finds the photos in the folder that `--photos` names."""

from pathlib import Path

from ..errors import InvalidRequestError

_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".heif", ".gif", ".tif", ".tiff", ".bmp")


def list_photos(folder: Path) -> list[Path]:
    """Returns the image files by name, without hidden ones such as the `._` files that macOS leaves on a USB stick."""
    photos = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in _SUFFIXES and path.is_file())
    if not photos:
        raise InvalidRequestError(f"{folder} holds no photos; their names end in {', '.join(_SUFFIXES)}")
    return photos
