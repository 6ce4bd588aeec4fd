"""Decodes a photo once for all the pictures of a request, though each of them brings it along."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from ...client.fields import Values
from ...pipeline.request.resized_inputs import ResizedInputs, resize_inputs, resize_key
from ...pipeline.spec.manifest import Manifest

# Each is only as large as its picture.
_MOST_KEPT = 16


@dataclass
class _Entry:
    photos: ResizedInputs | None = None
    decoding: threading.Lock = field(default_factory=threading.Lock)


class InputImageCache:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._lock = manifest, threading.Lock()
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()

    def fit(self, values: Values, group: str | None) -> ResizedInputs:
        """Only rows of one `group` share, so that the time taken tells no caller what another has sent."""
        if not group or not values.keys() & {"init_image", "control_image"}:
            return resize_inputs(values, self._manifest)
        key = group, resize_key(values)
        with self._lock:
            entry = self._entries.setdefault(key, _Entry())
            self._entries.move_to_end(key)
            if len(self._entries) > _MOST_KEPT:
                self._entries.popitem(last=False)
        with entry.decoding:
            entry.photos = entry.photos or resize_inputs(values, self._manifest)
            return entry.photos
