"""Each caller's options and open requests. WebUI has one set for the whole server, which all its callers share."""

import asyncio
import hashlib
import time
from collections import defaultdict
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from cachetools import LRUCache
from starlette.requests import Request

from ...client.errors import cancelled_error
from ..http.credentials import basic_credentials
from ..log.record import current_request
from .options import Options

T = TypeVar("T")

# It is for each key, so that no key can make the server forget another's options.
MAX_CALLERS_PER_KEY = 1000


class CallerId(NamedTuple):
    """Tells apart the programs that share a key, or that call a server with none."""

    key_id: str
    user_hash: bytes
    address: str


def identify_caller(request: Request) -> CallerId:
    user, _ = basic_credentials(request.headers)
    # Only a hash is kept, since the name may be long, or be the key itself.
    user_hash = hashlib.sha256(user.encode()).digest()
    return CallerId(current_request().key.id, user_hash, request.client.host if request.client else "")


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
    """It lives in one gateway's memory, and only that gateway's event loop uses it."""

    def __init__(self) -> None:
        self._options: dict[str, LRUCache[CallerId, Options]] = defaultdict(lambda: LRUCache(MAX_CALLERS_PER_KEY))
        # Oldest first.
        self._open: dict[CallerId, dict[OpenRequest, asyncio.Future[Any]]] = {}

    def options(self, caller: CallerId) -> Options:
        return self._options[caller.key_id].get(caller) or Options()

    def set_options(self, caller: CallerId, options: Options) -> None:
        self._options[caller.key_id][caller] = options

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
