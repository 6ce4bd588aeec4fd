from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from .async_client import AsyncClient
from .errors import ServerConnectionError
from .fields import Settings
from .result import Result
from .transport import DEFAULT_URL

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")


class Client:
    """`AsyncClient` for blocking code. Threads may share one, and it works inside a notebook's event loop."""

    def __init__(self, url: str = DEFAULT_URL, name: str = "sd", *, timeout: float | None = None) -> None:
        # tritonclient's own blocking HTTP client is bound to the thread that made it.
        self._client = AsyncClient(url, name, timeout=timeout)
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=_serve, args=(self._loop, self._client), name="sdtriton", daemon=True)
        thread.start()
        self._stop = weakref.finalize(self, _stop, self._loop, thread)

    def generate(self, prompt: str, **settings: Unpack[Settings]) -> Result:
        """Makes one picture. The keywords are the pipeline's inputs."""
        return self._wait_for(self._client.generate(prompt, **settings))

    def status(self) -> dict[str, Any]:
        """Whether the server is ready, and each pipeline's source, defaults and limits."""
        return self._wait_for(self._client.status())

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait_for(self, call: Coroutine[Any, Any, T]) -> T:
        if not self._stop.alive:
            call.close()
            raise ServerConnectionError("The client is closed")
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()


def _serve(loop: asyncio.AbstractEventLoop, client: AsyncClient) -> None:
    asyncio.set_event_loop(loop)
    loop.run_forever()
    unfinished = asyncio.all_tasks(loop)
    for task in unfinished:
        task.cancel()
    loop.run_until_complete(asyncio.gather(*unfinished, client.close(), return_exceptions=True))
    loop.close()


def _stop(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    loop.call_soon_threadsafe(loop.stop)
    if thread is not threading.current_thread():
        thread.join()
