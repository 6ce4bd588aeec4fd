"""What is known of one request: whose it is, and what has come of it. That becomes its line in the log."""

import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from ...client.caller import Caller
from ...client.tracing import Span, start_span
from ..store.keys import DEFAULT_API_KEY, ApiKey

REQUEST_ID_HEADER = "x-request-id"
# The order of a line's fields. Those that only some lines have follow these.
_FIRST_FIELDS = ("request_id", "key", "method", "route", "status", "outcome", "reason", "pipeline", "version")
_SPAN_FIELDS = ("request_id", "key", "outcome", "reason", "pipeline", "version", "pictures", "device_seconds")

_log = logging.getLogger("sdtriton.requests")


@dataclass
class RequestRecord:
    """It is for an HTTP request, or for one try at a stored job, which has the id of the request that stored it."""

    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    key: ApiKey = DEFAULT_API_KEY
    is_stored: bool = False
    span: Span = field(default_factory=Span)
    level: int = logging.INFO
    fields: dict[str, Any] = field(default_factory=dict)

    @property
    def caller(self) -> Caller:
        return Caller(self.key.name, self.key.weight, self.is_stored, self.id, self.span.traceparent)

    def identify(self, key: ApiKey) -> None:
        self.key = key
        self.note(key=key.name)

    def note(self, **fields: Any) -> None:
        self.fields |= fields

    def note_picture(self, info: dict[str, Any]) -> None:
        """Of several pictures, the line has the last one's timings."""
        self.note(
            version=info.get("version"),
            pictures=self.fields.get("pictures", 0) + 1,
            device_seconds=round(self.fields.get("device_seconds", 0) + info.get("device_seconds", 0), 4),
            timings=info["timings"],
        )


_current: ContextVar[RequestRecord] = ContextVar("request")


def current_request() -> RequestRecord:
    """Returns the record of the request that this task is working on."""
    return _current.get()


@contextmanager
def recording(event: str, record: RequestRecord, traceparent: str | None) -> Iterator[None]:
    """Makes the record the current one, traces the block, and logs the line when it ends."""
    started_at, token = time.monotonic(), _current.set(record)
    with start_span(event, traceparent, is_server=not record.is_stored) as record.span:
        try:
            yield
        finally:
            _current.reset(token)
            fields = {**dict.fromkeys(_FIRST_FIELDS), "request_id": record.id, **record.fields}
            fields |= {"seconds": round(time.monotonic() - started_at, 4), "trace_id": record.span.trace_id}
            has_failed = fields["outcome"] == "failed"
            record.span.describe({f"sdtriton.{name}": fields.get(name) for name in _SPAN_FIELDS}, has_failed)
            _log.log(logging.ERROR if has_failed else record.level, event, extra={"fields": fields})
