"""Gives each HTTP request an id, a span and a line in the log."""

import logging
import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .record import REQUEST_ID_HEADER, RequestRecord, recording

# Programs call these several times a second, and they would drown the other lines.
_POLLED_ROUTES = re.compile(
    r".*(/health/\w+|/ping|/v1/status|/sdapi/v1/progress|/v2/models/[^/]+_jobs/.*|/(page|docs-files)/[^/]+)"
)
_MAX_ROUTE_CHARACTERS = 300


class RequestLogMiddleware:
    """It goes around the whole app, so that it sees the response to an unexpected error too."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = RequestRecord()
        # The query may hold a prompt, and a picture's name is a secret.
        route = re.sub(r"/pictures/.+", "/pictures/{name}", scope["path"][:_MAX_ROUTE_CHARACTERS])
        record.note(method=scope["method"], route=route)
        is_answered = False

        async def send_with_id(message: Message) -> None:
            nonlocal is_answered
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[REQUEST_ID_HEADER] = record.id
                record.note(status=message["status"])
            elif not message.get("more_body"):
                is_answered = True
            await send(message)

        with recording("request", record, Headers(scope=scope).get("traceparent")):
            try:
                await self._app(scope, receive, send_with_id)
            finally:
                _conclude(record, is_answered)


def _conclude(record: RequestRecord, is_answered: bool) -> None:
    fields = record.fields
    if not is_answered and "outcome" not in fields:
        record.note(outcome="cancelled", reason="disconnected")
    fields.setdefault("outcome", "done")
    if fields["outcome"] == "done" and _POLLED_ROUTES.fullmatch(fields["route"]):
        record.level = logging.DEBUG
    record.span.rename(fields["method"])
    http = {"http.request.method": "method", "url.path": "route", "http.response.status_code": "status"}
    record.span.describe({attribute: fields.get(name) for attribute, name in http.items()})
