"""Writes the log to standard error, as text or as JSON."""

import logging
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from logging.handlers import QueueHandler
from typing import Any

import structlog

# Lines wait in memory while the reader is slow. Past this many they are dropped, rather than hold up a request.
_MAX_WAITING_LINES = 10_000
_FLUSH_SECONDS = 2
# The fields of a request's line that may quote what a caller wrote.
_PRIVATE_FIELDS = ("prompt", "negative_prompt", "message")

log = logging.getLogger("sdtriton")


def log_message(message: str) -> None:
    """Logs a line of the supervisor's, which has no level of its own."""
    log.log(logging.WARNING if message.startswith("Warning") else logging.INFO, message)


@contextmanager
def logging_to_stderr(log_format: str, with_prompts: bool, verbose: bool) -> Iterator[None]:
    """While the block lasts, this is where our own lines go, and every library's warnings."""
    as_json = log_format == "json" or (log_format == "auto" and not sys.stderr.isatty())
    writer = _BackgroundWriter(as_json, hidden_fields=() if with_prompts else _PRIVATE_FIELDS)
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
    logging.getLogger().addHandler(writer)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(writer)
        writer.stop()


class _BackgroundWriter(QueueHandler):
    """Formats and writes on a thread of its own. A record's `fields`, a dict, become fields of its line."""

    def __init__(self, as_json: bool, hidden_fields: tuple[str, ...]) -> None:
        self._records: queue.Queue[logging.LogRecord | None] = queue.Queue(_MAX_WAITING_LINES)
        super().__init__(self._records)
        self._hidden_fields = hidden_fields
        self._render: Any = structlog.processors.JSONRenderer()
        if not as_json:
            # With `repr`, a caller's text can't start a line of its own or control the terminal.
            self._render = structlog.dev.ConsoleRenderer(
                pad_event_to=0, colors=False, repr_native_str=True, sort_keys=False
            )
        self._dropped = 0
        # Not `sys.stderr` itself: Python can't exit while a thread is blocked in a write to that.
        self._stream = open(sys.stderr.fileno(), "wb", buffering=0, closefd=False)  # noqa: SIM115
        self._thread = threading.Thread(target=self._keep_writing, name="log", daemon=True)
        self._thread.start()

    def enqueue(self, record: logging.LogRecord) -> None:
        record.dropped_before = self._dropped
        try:
            self._records.put_nowait(record)
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def stop(self) -> None:
        with suppress(queue.Full):
            self._records.put(None, timeout=_FLUSH_SECONDS)
        self._thread.join(_FLUSH_SECONDS)

    def _keep_writing(self) -> None:
        while record := self._records.get():
            with suppress(OSError):
                self._stream.write(f"{self._format(record)}\n".encode(errors="backslashreplace"))

    def _format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        line = {"timestamp": time, "level": record.levelname.lower(), "event": record.getMessage()}
        fields = {**getattr(record, "fields", {}), "dropped_lines": getattr(record, "dropped_before", 0) or None}
        line |= {name: value for name, value in fields.items() if value is not None and name not in self._hidden_fields}
        return self._render(None, "", line)
