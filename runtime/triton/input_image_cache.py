"""Decodes an input image once for all the images of a request, though each of their jobs brings a copy of it."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, field

from cachetools import LRUCache

from ...client.fields import Values
from ...pipeline.request.resized_inputs import ResizedInputs, resize_inputs, resize_key
from ...pipeline.spec.manifest import Manifest

# Each entry is only as large as the image that is generated from it, and one bit for each pixel of a big mask.
_MAX_ENTRIES = 16


@dataclass
class _Entry:
    images: ResizedInputs | None = None
    # Held while they are decoded, so that another thread waits for the result rather than decoding them too.
    decoding: threading.Lock = field(default_factory=threading.Lock)


class InputImageCache:
    """Keeps the most recently resized input images. Threads may share it."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._lock = threading.Lock()
        self._entries: LRUCache[Hashable, _Entry] = LRUCache(_MAX_ENTRIES)

    def resize(self, values: Values, group: str | None) -> ResizedInputs:
        """As `resize_inputs`. Only rows of one `group` share, so that timing tells no caller what another has sent."""
        if not group or not values.keys() & {"init_image", "control_image"}:
            return resize_inputs(values, self._manifest)
        key = group, resize_key(values)
        with self._lock:
            entry = self._entries.setdefault(key, _Entry())
        with entry.decoding:
            if entry.images is None:
                entry.images = resize_inputs(values, self._manifest)
            return entry.images
