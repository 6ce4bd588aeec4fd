"""Each caller's options and open requests. WebUI has one set for the whole server, which all its callers share."""

import asyncio
import hashlib
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from starlette.requests import Request

from ...client.errors import cancelled_error
from ..http.credentials import basic_credentials
from ..log.record import current_request
from ..store.store import Store
from .options import Options

T = TypeVar("T")


class CallerId(NamedTuple):
    """Tells apart the programs that share a key, or that call a server with none."""

    key_id: str
    # Of its Basic user name and its address. A name may be long, or be the key itself.
    checksum: str


def identify_caller(request: Request) -> CallerId:
    user, _ = basic_credentials(request.headers)
    address = request.client.host if request.client else ""
    return CallerId(current_request().key.id, hashlib.sha256(f"{address} {user}".encode()).hexdigest())


@dataclass(eq=False)
class OpenRequest:
    """A `txt2img` or `img2img` that has not been answered yet."""

    count: int
    timestamp: str = field(default_factory=lambda: time.strftime("%Y%m%d%H%M%S", time.gmtime()))
    # These two are set once its jobs are about to be sent.
    pipeline: str = ""
    job_ids: list[str] = field(default_factory=list)
    completed_job_ids: set[str] = field(default_factory=set)
    # The latest preview's file.
    preview: bytes | None = None


class Callers:
    """The options are in the store. The open requests are this gateway's own, and only its event loop uses them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # Oldest first.
        self._open: dict[CallerId, dict[OpenRequest, asyncio.Future[Any]]] = {}

    async def options(self, caller: CallerId) -> Options:
        return Options(**await self._store.run(self._store.webui_options.get, *caller))

    async def set_options(self, caller: CallerId, options: Options) -> None:
        await self._store.run(self._store.webui_options.put, *caller, options.to_stored())

    def oldest_request(self, caller: CallerId) -> OpenRequest | None:
        return next(iter(self._open.get(caller, ())), None)

    def interrupt(self, caller: CallerId) -> None:
        for task in self._open.get(caller, {}).values():
            task.cancel()

    async def run(self, caller: CallerId, request: OpenRequest, work: Coroutine[Any, Any, T]) -> T:
        """Does the request's work, and raises the error for a cancelled job if the caller interrupts it."""
        task = asyncio.ensure_future(work)
        self._open.setdefault(caller, {})[request] = task
        try:
            await asyncio.wait([task])
        finally:
            # If the caller has disconnected, it is still running.
            task.cancel()
            del self._open[caller][request]
            if not self._open[caller]:
                del self._open[caller]
        if task.cancelled():
            raise cancelled_error()
        return task.result()
