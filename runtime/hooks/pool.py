"""The processes that run one of a pipeline's hooks for a stage."""

import asyncio
import statistics
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ...client.errors import Reason, ServerError, retry_later_error
from ...pipeline.hooks.errors import HookFailedError
from ...pipeline.hooks.process import HookProcess
from ...pipeline.spec.manifest import HooksRecord

T = TypeVar("T")

# When a call has waited this long for a process, another is started.
_GROW_AFTER_SECONDS = 0.2
_TIMED_CALLS = 15


class HookPool:
    """It starts with one process, adds more while calls wait, and replaces those that hang or crash."""

    def __init__(self, hook: str, path: Path, record: HooksRecord, log: Callable[[str], None]) -> None:
        """Returns once the first process has imported the file, and raises ServerError if it can't."""
        self._hook, self._path, self._record, self._log = hook, path, record, log
        # Read once, so that a later process runs the same code, whatever has been exported since.
        self._source = path.read_bytes()
        # One for each call, and one to start a process. They last, as they must, for as long as the processes.
        self._threads = ThreadPoolExecutor(record.processes + 1)
        self._turns = asyncio.Semaphore(record.processes)
        self._processes: set[HookProcess] = set()
        # The one that was used last goes first, so a light load keeps to one process.
        self._idle: asyncio.LifoQueue[HookProcess] = asyncio.LifoQueue()
        self._starting: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._durations: deque[float] = deque(maxlen=_TIMED_CALLS)
        self._is_closed = False
        try:
            self._add(self._start_process())
        except HookFailedError as error:
            raise ServerError(f"its hooks can't be loaded: {error}") from None

    @property
    def typical_seconds(self) -> float:
        """How long a call takes. It is the median, so that one that hung says nothing of the next."""
        return statistics.median_low(self._durations or [0])

    async def call(self, *arguments: object, patience: float | None = None) -> Any:
        """Runs the hook in a free process. If none comes free within `patience` seconds, the server is overloaded."""
        try:
            async with asyncio.timeout(patience):
                await self._turns.acquire()
        except TimeoutError:
            problem = f"the server is too busy to run this request's {self._hook} hook"
            raise retry_later_error(problem, Reason.OVERLOADED) from None
        try:
            process = await self._take_process()
        except BaseException:
            self._turns.release()
            raise
        # A call whose request is cancelled runs on, since a new process could take long to import the file.
        return await asyncio.shield(self._run_in_background(self._call_in(process, arguments)))

    def close(self) -> None:
        self._is_closed = True
        for process in self._processes:
            process.kill()
        for task in self._tasks:
            task.cancel()
        self._threads.shutdown(wait=False)

    async def _take_process(self) -> HookProcess:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_GROW_AFTER_SECONDS):
                    process = await self._idle.get()
                if process.is_alive:
                    return process
                self._remove(process)
            if len(self._processes) < self._record.processes:
                starting = self._start_another()
                if not self._processes:
                    await asyncio.shield(starting)

    async def _call_in(self, process: HookProcess, arguments: tuple[object, ...]) -> Any:
        start = time.monotonic()
        try:
            return await self._in_thread(lambda: process.call(self._hook, self._record.timeout, *arguments))
        except HookFailedError as error:
            self._log(f"{error}\n{error.details}".strip())
            raise
        finally:
            self._durations.append(time.monotonic() - start)
            if process.is_alive:
                self._idle.put_nowait(process)
            elif not self._is_closed:
                self._remove(process)
            self._turns.release()

    def _add(self, process: HookProcess) -> None:
        self._processes.add(process)
        self._idle.put_nowait(process)

    def _remove(self, process: HookProcess) -> None:
        process.kill()
        self._processes.remove(process)
        if not self._processes:
            self._start_another()

    def _start_another(self) -> "asyncio.Task[None]":
        """Starts a process, unless one is starting already."""

        async def start() -> None:
            try:
                self._add(await self._in_thread(self._start_process))
            except HookFailedError as error:
                self._log(f"{self._path.name} can't be loaded any more: {error}\n{error.details}".strip())
                raise ServerError("the pipeline's hooks can't be loaded; the server's log has the details") from None

        if self._starting is None or self._starting.done():
            self._starting = self._run_in_background(start())
        return self._starting

    def _start_process(self) -> HookProcess:
        process = HookProcess()
        process.import_file(self._source, self._path)
        return process

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def _run_in_background(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        def forget(task: "asyncio.Task[T]") -> None:
            self._tasks.discard(task)
            # Its error has been logged, and its request may be gone. Asking for it keeps asyncio quiet.
            if not task.cancelled():
                task.exception()

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(forget)
        return task
