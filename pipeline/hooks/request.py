"""The `request` that hooks are given, and how what `before` leaves in it becomes a row's inputs again."""

import copy
import hashlib
from typing import Any

from PIL import Image

from ...client.encoding import encode_inputs
from ...client.errors import InvalidRequestError
from ...client.fields import FIELDS, Values
from ..images.input_image import BACKGROUNDS, InputImage
from ..images.masks import own_mask, read_mask
from ..request.input_values import read_input
from .errors import MisuseError, UnknownAttributeError

_IMAGES = [name for name, field in FIELDS.items() if field.kind == "image"]
# The caller's program relies on these to follow its job, and to read the answer.
_READ_ONLY = ("job_id", "output_encoding")


class Request:
    """A row's inputs, as attributes. Each is None if it was not given, except the prompts and `extra`.

    A photo is decoded only when a hook asks for it, and its file is replaced only if the hook changes its pixels.
    """

    # It has no public methods, so that its attributes are exactly the inputs.
    __slots__ = ("_assigned", "_current", "_digests", "_given")

    def __init__(self, values: Values, prompts: dict[str, str]) -> None:
        """`prompts` are the row's prompts with the pipeline's defaults filled in."""
        self._given = values
        self._current = {name: values.get(name) for name in FIELDS if name not in _IMAGES}
        self._current |= {**prompts, "extra": copy.deepcopy(values.get("extra", {}))}
        self._assigned: set[str] = set()
        # Of each photo that has been decoded, as it was then.
        self._digests: dict[str, bytes | None] = {}

    def __getattr__(self, name: str) -> Any:
        if name not in FIELDS:
            raise UnknownAttributeError("request", name, FIELDS)
        if name not in self._current:
            self._current[name] = _decode(name, self._given)
            self._digests[name] = _digest(self._current[name])
        return self._current[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            object.__setattr__(self, name, value)
            return
        if name not in FIELDS:
            raise UnknownAttributeError("request", name, FIELDS)
        if name in _READ_ONLY:
            raise MisuseError(f"request.{name} can't be changed, since the caller relies on it")
        self._current[name] = value
        self._assigned.add(name)

    def __dir__(self) -> list[str]:
        return list(FIELDS)

    def __repr__(self) -> str:
        return f"Request({', '.join(f'{name}={getattr(self, name)!r}' for name in FIELDS)})"


def changes_of(request: Request) -> Values:
    """Returns the inputs that a hook has changed, each checked as a caller's is. One that it removed is None."""
    current, given = request._current, request._given
    changes = {name: current[name] for name in request._assigned if name not in _IMAGES}
    if current["extra"] != given.get("extra", {}):
        changes["extra"] = current["extra"]
    for name in _IMAGES:
        if name in current and not _is_as_decoded(request, name):
            changes[name] = current[name]
    # The photo that the hook was given has no holes any more, so they become a mask.
    if changes.get("init_image") is not None and "mask_image" not in given and request.mask_image is not None:
        changes["mask_image"] = request.mask_image
    # The caller's mask_format was about the caller's file.
    if "mask_image" in changes:
        changes.setdefault("mask_format", None)
    try:
        return {name: _check(name, value) for name, value in changes.items()}
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{error} (as the pipeline's before hook left it)") from None


def _decode(name: str, values: Values) -> Image.Image | None:
    image = None
    if name == "mask_image" and name in values:
        image = read_mask(values[name], values.get("mask_format"), is_whole=True)
    elif name in values:
        image = values[name].decode(BACKGROUNDS[name], is_whole=True)
    elif name == "mask_image" and "init_image" in values and values["init_image"].may_have_alpha:
        _, alpha = values["init_image"].decode_with_alpha(BACKGROUNDS["init_image"])
        image = own_mask(alpha, values.get("mask_format"))
    if image is None:
        return None
    # A copy without the file's rotation and colour profile, which have been applied and must not be again.
    image = image.convert("RGB")
    image.info = {}
    return image


def _is_as_decoded(request: Request, name: str) -> bool:
    image = request._current[name]
    if name not in request._digests or not isinstance(image, Image.Image | None):
        return False
    return _digest(image) == request._digests[name]


def _digest(image: Image.Image | None) -> bytes | None:
    if image is None:
        return None
    return f"{image.mode} {image.size}".encode() + hashlib.sha256(image.tobytes()).digest()


def _check(name: str, value: object) -> Any:
    if value is None:
        return None
    if name in _IMAGES:
        return _check_image(name, value)
    # In a request, an empty prompt asks for the default. Here the default was in sight, and was taken away.
    if name in ("prompt", "negative_prompt") and isinstance(value, str) and not value:
        return value
    return read_input(FIELDS[name], encode_inputs({name: value})[name][0, 0])


def _check_image(name: str, value: object) -> InputImage:
    if isinstance(value, Image.Image):
        return InputImage.from_pixels(name, value)
    # Text is base64, as in a request. It is never a path, since it may have come from the caller in `extra`.
    if isinstance(value, str):
        value = value.encode(errors="replace")
    if not isinstance(value, bytes):
        raise InvalidRequestError(f"{name} must be a PIL image or a file's bytes, not {type(value).__name__}")
    return InputImage(name, value)
