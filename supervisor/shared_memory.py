"""Checks the size of /dev/shm. Every image crosses between Triton's processes there, and Docker gives it 64 MB."""

import math
import shutil

from ..client.errors import FixableError
from ..client.fields import MAX_IMAGE_BYTES, MAX_ROWS
from ..pipeline.spec.manifest import Manifest

_MB = 2**20
# Each model's region starts at 1 MB, grows as it must, and never shrinks.
_IDLE_BYTES = 16 * _MB
# The three input images and the output lie in the stages' regions, on their way in and out.
_BYTES_PER_PIXEL = 40


def check_shared_memory(manifests: list[Manifest]) -> FixableError | None:
    """Raises if one image of the largest size would not fit.

    If only a busy server might run short, the error is returned instead, to be shown as a warning.
    """
    free = shutil.disk_usage("/dev/shm").free
    images = sum(_BYTES_PER_PIXEL * manifest.limits.max_area for manifest in manifests)
    least = _IDLE_BYTES * max(1, len(manifests)) + images
    ample = least + (MAX_ROWS - 1) * images + 4 * MAX_IMAGE_BYTES
    if free >= ample:
        return None
    size = f"{math.ceil(ample / 2**30)}g"
    found = f"/dev/shm has {free // _MB} MB free"
    fix = f"give Docker --shm-size={size}, or run `sudo mount -o remount,size={size} /dev/shm`"
    if free < least:
        needs = f"at least {math.ceil(least / _MB)} MB, and {math.ceil(ample / _MB)} MB under load"
        raise FixableError(f"{found}, and the server needs {needs}", fix)
    return FixableError(f"{found}, and under load the server may need {math.ceil(ample / _MB)} MB", fix)
