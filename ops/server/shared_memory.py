"""Every tensor crosses between Triton's processes through /dev/shm, and Docker gives that only 64 MB."""

import math
import shutil

from ...client.errors import SdtritonError
from ...client.fields import MAX_PHOTO_BYTES, MAX_ROWS
from ...pipeline.spec.manifest import MAX_CHUNKS, Manifest

_MB = 2**20
# Each model's region starts at 1 MB, grows as it must, and never shrinks.
_IDLE_BYTES = 16 * _MB
# The VAE's fp32 pixels lie in four regions, and a photo and its file in three more.
_BYTES_PER_PIXEL = 4 * 12 + 3 * 4


def check_shared_memory(manifests: list[Manifest]) -> str | None:
    """Raises if one picture of the largest size would not fit. Returns a warning if a busy server might not."""
    free = shutil.disk_usage("/dev/shm").free
    pictures = sum(map(_bytes_for_a_picture, manifests))
    least = _IDLE_BYTES * max(1, len(manifests)) + pictures
    ample = least + (MAX_ROWS - 1) * pictures + 4 * MAX_PHOTO_BYTES + sum(map(_bytes_for_features, manifests))
    if free >= ample:
        return None
    size = f"{math.ceil(ample / 2**30)}g"
    found = f"/dev/shm has {free // _MB} MB free"
    cure = f"give Docker --shm-size={size}, or run `sudo mount -o remount,size={size} /dev/shm`"
    if free < least:
        needs = f"at least {math.ceil(least / _MB)} MB, and {math.ceil(ample / _MB)} MB under load"
        raise SdtritonError(f"{found}, and the server needs {needs}; {cure}")
    return f"{found}, and under load the server may need {math.ceil(ample / _MB)} MB; {cure}"


def _bytes_for_a_picture(manifest: Manifest) -> int:
    clip = manifest.architecture
    longest_prompts = 2 * MAX_CHUNKS * clip.text_length * clip.text_width * 4
    # They lie in the regions of the text encoder, `prepare`, `denoise` (twice) and the UNet.
    # A control image lies in those of `prepare` and `denoise`, and its rows in those of `denoise` and the UNet.
    control = 3 * (2 + 2 * clip.guided_rows) * clip.has_controlnet
    return (_BYTES_PER_PIXEL + control) * manifest.limits.max_area + 5 * longest_prompts


def _bytes_for_features(manifest: Manifest) -> int:
    """With `cache_interval`, a picture's rows of them lie in the regions of each UNet and of `denoise`."""
    architecture = manifest.architecture
    row = 4 * architecture.feature_channels * manifest.limits.max_area // architecture.vae_scale**2
    return (len(architecture.unets) + 1) * architecture.guided_rows * row
