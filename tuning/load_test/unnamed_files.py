"""Temporary files for perf_analyzer's input and results, which hold the user's photos.

They are in no folder, so nothing is left behind even if the process is killed. perf_analyzer opens them through /proc.
"""

import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def unnamed_file() -> Iterator[Path]:
    """Yields the path of an empty temporary file."""
    with tempfile.TemporaryFile() as file:
        yield _path_of(file.fileno())


@contextmanager
def unnamed_pipe() -> Iterator[tuple[Path, Future[str]]]:
    """Yields a path to write to, and a future that holds the written text once the block has ended.

    It is a pipe because perf_analyzer won't export its results to a file that exists.
    """
    read_end, write_end = os.pipe()
    with open(read_end, encoding="utf-8", errors="replace") as pipe, ThreadPoolExecutor(1) as reader:
        try:
            yield _path_of(write_end), reader.submit(pipe.read)
        finally:
            os.close(write_end)


def _path_of(descriptor: int) -> Path:
    return Path(f"/proc/{os.getpid()}/fd/{descriptor}")
