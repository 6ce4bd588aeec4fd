"""The blocking client."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from anyio.from_thread import BlockingPortal, start_blocking_portal

from .address import DEFAULT_URL
from .async_client import DEFAULT_RETRIES, AsyncClient, OnPreview, OnProgress
from .errors import ServerConnectionError
from .fields import DEFAULT_NAME, Settings
from .result import PREVIEWS_KEPT, Preview, Result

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
        # tritonclient's own blocking HTTP client is bound to the thread that made it, so this runs the async one on a
        # thread of its own.
        self._client = AsyncClient(url, name, timeout=timeout, retries=retries, api_key=api_key)
        resources = ExitStack()
        event_loop = resources.enter_context(start_blocking_portal())
        self._portal = resources.enter_context(event_loop.wrap_async_context_manager(_open_portal(self._client)))
        self._close_once = weakref.finalize(self, _close, resources, event_loop.call(threading.get_ident))

    def generate(
        self,
        prompt: str | None = None,
        *,
        on_progress: OnProgress | None = None,
        on_preview: OnPreview | None = None,
        **settings: Unpack[Settings],
    ) -> Result:
        """Makes one image. The keywords are the pipeline's inputs. If the call is interrupted, so is the job."""
        if not (on_progress or on_preview):
            return self._wait_for(partial(self._client.generate, prompt, **settings))
        # The callbacks run in the caller's thread, where they may use this client, to cancel say.
        callbacks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        previews: deque[Preview] = deque(maxlen=PREVIEWS_KEPT)

        def queue_progress(progress: dict[str, Any]) -> None:
            callbacks.put(lambda: on_progress and on_progress(progress))

        def queue_preview(preview: Preview) -> None:
            previews.append(preview)
            callbacks.put(lambda: on_preview and previews and on_preview(previews.popleft()))

        generate = partial(
            self._client.generate,
            prompt,
            on_progress=queue_progress if on_progress else None,
            on_preview=queue_preview if on_preview else None,
            **settings,
        )
        with self._running(generate) as future:
            future.add_done_callback(lambda _: callbacks.put(None))
            for callback in iter(callbacks.get, None):
                callback()
            return future.result()

    def submit(
        self, prompt: str | None = None, *, idempotency_key: str | None = None, **settings: Unpack[Settings]
    ) -> str:
        """Stores a job for one image at a gateway, and returns its `job_id` once it would survive a crash."""
        return self._wait_for(partial(self._client.submit, prompt, idempotency_key=idempotency_key, **settings))

    def collect(self, job_id: str, wait: float | None = None) -> Result:
        """Waits for a stored job, and returns its image or raises its error. After `wait` seconds, TimeoutError."""
        return self._wait_for(partial(self._client.collect, job_id, wait))

    def jobs(self, state: str | None = None) -> list[dict[str, Any]]:
        """The key's stored jobs, the newest first. `state` is `unfinished`, or a state that jobs end in."""
        return self._wait_for(partial(self._client.jobs, state))

    def delete(self, job_id: str) -> None:
        """Deletes a stored job and its image."""
        self._wait_for(partial(self._client.delete, job_id))

    def progress(self, job_id: str) -> dict[str, Any]:
        """The job's `state`, and while it lasts its `position`, `step`, `steps` and `seconds_left`."""
        return self._wait_for(partial(self._client.progress, job_id))

    def cancel(self, job_id: str) -> bool:
        """Cancels a job. Returns False if it had already ended otherwise, or the server doesn't know it."""
        return self._wait_for(partial(self._client.cancel, job_id))

    def load(self) -> dict[str, Any]:
        """This pipeline's `load`, as in `status`."""
        return self._wait_for(self._client.load)

    def status(self) -> dict[str, Any]:
        """Whether the server is ready, and each pipeline's source, defaults, limits and load."""
        return self._wait_for(self._client.status)

    def close(self) -> None:
        """Cancels any calls that are still running, and their jobs."""
        self._close_once()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait_for(self, call: Callable[[], Awaitable[T]]) -> T:
        with self._running(call) as future:
            return future.result()

    @contextmanager
    def _running(self, call: Callable[[], Awaitable[T]]) -> Iterator[Future[T]]:
        """Starts a call on the client's thread, and cancels it if the block is left early, as by Ctrl-C."""
        if not self._close_once.alive:
            raise ServerConnectionError("The client is closed")
        future = self._portal.start_task_soon(call)
        try:
            yield future
        finally:
            future.cancel()


@asynccontextmanager
async def _open_portal(client: AsyncClient) -> AsyncIterator[BlockingPortal]:
    """The portal ends its calls before the client closes, since a cancelled call needs the client to cancel its job."""
    async with client, BlockingPortal() as portal:
        yield portal
        await portal.stop(cancel_remaining=True)


def _close(resources: ExitStack, event_loop_thread: int) -> None:
    if threading.get_ident() == event_loop_thread:
        # The garbage collector can get here on the event loop's own thread, which can't wait for itself.
        threading.Thread(target=resources.close).start()
    else:
        resources.close()
