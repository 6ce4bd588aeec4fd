from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from .async_client import DEFAULT_RETRIES, AsyncClient, OnProgress
from .errors import ServerConnectionError
from .fields import DEFAULT_NAME, Settings
from .result import Result
from .transport import DEFAULT_URL

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")


class Client:
    """`AsyncClient` for blocking code. Threads may share one, and it works inside a notebook's event loop."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        name: str = DEFAULT_NAME,
        *,
        timeout: float | None = None,
        retries: int = DEFAULT_RETRIES,
        api_key: str | None = None,
    ) -> None:
        # tritonclient's own blocking HTTP client is bound to the thread that made it.
        self._client = AsyncClient(url, name, timeout=timeout, retries=retries, api_key=api_key)
        self._loop = asyncio.new_event_loop()
        self._calls: set[asyncio.Task[Any]] = set()
        arguments = self._loop, self._client, self._calls
        thread = threading.Thread(target=_serve, args=arguments, name="sdtriton", daemon=True)
        thread.start()
        self._stop = weakref.finalize(self, _stop, self._loop, thread)

    def generate(self, prompt: str, *, on_progress: OnProgress | None = None, **settings: Unpack[Settings]) -> Result:
        """Makes one picture. The keywords are the pipeline's inputs. If the call is interrupted, so is the job."""
        if on_progress is None:
            return self._wait_for(self._client.generate(prompt, **settings))
        # The callback runs in the caller's thread, where it may use this client, to cancel say.
        news: SimpleQueue[dict[str, Any] | None] = SimpleQueue()
        with self._running(self._client.generate(prompt, on_progress=news.put, **settings)) as future:
            future.add_done_callback(lambda _: news.put(None))
            for progress in iter(news.get, None):
                on_progress(progress)
            return future.result()

    def progress(self, job_id: str) -> dict[str, Any]:
        """The job's `state`, and while it lasts its `position`, `step`, `steps` and `seconds_left`."""
        return self._wait_for(self._client.progress(job_id))

    def cancel(self, job_id: str) -> bool:
        """False if the job had ended otherwise, or the server doesn't know it."""
        return self._wait_for(self._client.cancel(job_id))

    def load(self) -> dict[str, Any]:
        """This pipeline's `load`, as in `status`."""
        return self._wait_for(self._client.load())

    def status(self) -> dict[str, Any]:
        """Whether the server is ready, and each pipeline's source, defaults, limits and load."""
        return self._wait_for(self._client.status())

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait_for(self, call: Coroutine[Any, Any, T]) -> T:
        with self._running(call) as future:
            return future.result()

    @contextmanager
    def _running(self, call: Coroutine[Any, Any, T]) -> Iterator[Future[T]]:
        if not self._stop.alive:
            call.close()
            raise ServerConnectionError("The client is closed")
        future = asyncio.run_coroutine_threadsafe(_listed(call, self._calls), self._loop)
        try:
            yield future
        finally:
            future.cancel()


async def _listed(call: Coroutine[Any, Any, T], calls: set[asyncio.Task[Any]]) -> T:
    task = asyncio.current_task()
    assert task
    calls.add(task)
    task.add_done_callback(calls.discard)
    return await call


def _serve(loop: asyncio.AbstractEventLoop, client: AsyncClient, calls: set[asyncio.Task[Any]]) -> None:
    asyncio.set_event_loop(loop)
    loop.run_forever()
    unfinished = list(calls)
    for task in unfinished:
        task.cancel()
    # In this order, since a call that is cancelled has the server cancel its job.
    loop.run_until_complete(asyncio.gather(*unfinished, return_exceptions=True))
    loop.run_until_complete(client.close())
    loop.close()


def _stop(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    loop.call_soon_threadsafe(loop.stop)
    if thread is not threading.current_thread():
        thread.join()
