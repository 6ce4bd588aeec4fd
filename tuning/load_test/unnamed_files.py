"""perf_analyzer's input and export hold the user's photos. They are in no folder, so not even a kill leaves them."""

import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def nameless_file() -> Iterator[Path]:
    with tempfile.TemporaryFile() as file:
        yield _path_of(file.fileno())


@contextmanager
def nameless_pipe() -> Iterator[tuple[Path, Future[str]]]:
    """A path to write to, and after the block, what was written. perf_analyzer won't export to a file that exists."""
    reading, writing = os.pipe()
    with open(reading, encoding="utf-8", errors="replace") as pipe, ThreadPoolExecutor(1) as reader:
        try:
            yield _path_of(writing), reader.submit(pipe.read)
        finally:
            os.close(writing)


def _path_of(descriptor: int) -> Path:
    return Path(f"/proc/{os.getpid()}/fd/{descriptor}")
