"""Sends a request's progress, previews and images as server-sent events."""

import base64
import io
import json
import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from PIL import Image
from starlette.responses import StreamingResponse
from starlette.types import Send

from ...client import Result
from ...client.progress import ProgressThrottle
from ..errors import as_api_error
from .job_group import ImageCompleted, ImageEvent, ImagePreview, ImageProgress
from .requests import ImageRequest
from .responses import describe_image, json_with_image

# OpenAI's `completed` event must have a `usage`, and nothing is billed here.
_NO_USAGE = {
    "input_tokens": 0,
    "output_tokens": 0,
    "total_tokens": 0,
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
}
# Clients skip an event stream's comments. This one keeps a proxy from giving up on the stream.
_KEEP_ALIVE_COMMENT = b": working\n\n"


class EventStream:
    """Sends one request's progress, previews and images as server-sent events."""

    def __init__(self, request: ImageRequest, pipeline: str) -> None:
        self._type_prefix = "image_edit" if request.is_edit else "image_generation"
        self._wants_progress = request.wants_progress
        self._pipeline = pipeline
        # One throttle watches the progress of all the images together, so that the stream has a single heartbeat.
        self._throttle = ProgressThrottle()
        self._progress_by_image: dict[str, dict[str, Any]] = {}
        self._previews_sent = Counter[int]()

    async def send_all(self, events: AsyncIterator[ImageEvent], send: Send) -> None:
        # Nothing is sent before the first event, so that a rejection can still have its HTTP status.
        first = await anext(events)
        headers = {"X-Accel-Buffering": "no"}
        response = StreamingResponse(self._encode_all(first, events), 200, headers, "text/event-stream")
        await response.stream_response(send)

    async def _encode_all(self, first: ImageEvent, rest: AsyncIterator[ImageEvent]) -> AsyncIterator[bytes]:
        """Yields the stream's chunks. An error becomes its last event."""
        event: ImageEvent | None = first
        try:
            while event:
                if isinstance(event, ImageCompleted):
                    yield self._encode_image(event)
                elif isinstance(event, ImagePreview):
                    yield self._encode_preview(event)
                elif chunk := self._encode_progress(event):
                    yield chunk
                event = await anext(rest, None)
        except Exception as error:
            yield _encode_event("error", as_api_error(error).body())

    def _encode_image(self, event: ImageCompleted) -> bytes:
        body = {
            "index": event.index,
            "created_at": int(time.time()),
            **describe_image(event.result, self._pipeline),
            "quality": "auto",
            "usage": _NO_USAGE,
        }
        return _encode_event(f"{self._type_prefix}.completed", body, event.result)

    def _encode_preview(self, event: ImagePreview) -> bytes:
        preview, header = event.preview, Image.open(io.BytesIO(event.preview.data))
        body = {
            "index": event.index,
            "partial_image_index": self._previews_sent[event.index],
            "created_at": int(time.time()),
            "size": f"{header.width}x{header.height}",
            "output_format": str(header.format).lower(),
            "background": "opaque",
            "quality": "auto",
            "step": preview.step,
            "steps": preview.steps,
            "b64_json": base64.b64encode(preview.data).decode(),
        }
        self._previews_sent[event.index] += 1
        return _encode_event(f"{self._type_prefix}.partial_image", body)

    def _encode_progress(self, event: ImageProgress) -> bytes | None:
        """Returns a progress event, or a comment for a caller who wants none. Returns None if nothing is due."""
        if self._wants_progress:
            # The throttle would take a nested `seconds_left`, which differs every time, for a change.
            self._progress_by_image[str(event.index)] = {**event.progress, "seconds_left": None}
        if not self._throttle.should_send(self._progress_by_image):
            return None
        if not self._wants_progress:
            return _KEEP_ALIVE_COMMENT
        return _encode_event(f"{self._type_prefix}.progress", {"index": event.index, **event.progress})


def _encode_event(event_type: str, body: dict[str, Any], result: Result | None = None) -> bytes:
    body = {"type": event_type, **body}
    data = json_with_image(body, result) if result else [json.dumps(body).encode()]
    return b"".join([f"event: {event_type}\ndata: ".encode(), *data, b"\n\n"])
