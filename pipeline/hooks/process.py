"""A process that has imported a hooks file. Only a process can be stopped whatever its code does."""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ...client.errors import InvalidRequestError
from .errors import HookFailedError

# Enough to load a model.
IMPORT_SECONDS = 120


class Reply(NamedTuple):
    """The child's answer. It holds nothing of the hooks file's own classes, which only the child has."""

    value: Any = None
    problem: str | None = None
    # Whether the problem is the request's, and not the hook's.
    is_invalid: bool = False
    details: str = ""


class HookProcess:
    """Runs one call at a time. It is killed when the thread that made it ends."""

    def __init__(self, folder: Path | None = None) -> None:
        """Starts the process, in that working folder. `import_file` comes next."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [_python(), "-P", "-u", "-m", f"{__package__}.child", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                cwd=folder,
            )
        self._connection = Connection(os.dup(self._socket.fileno()))
        self._is_killed = False

    @property
    def is_alive(self) -> bool:
        return not self._is_killed and self._process.poll() is None

    def import_file(self, source: bytes, path: Path) -> list[str]:
        """Returns the names of the file's hooks. An error's message may hold paths, so it is not for callers."""
        reply = self._exchange((source, str(path)), IMPORT_SECONDS, "its import")
        if reply.problem is not None:
            self.kill()
            raise HookFailedError(reply.problem, reply.details)
        return reply.value

    def call(self, hook: str, seconds: float, *arguments: object) -> Any:
        """Runs child.py's `call_before` or `call_after`. If that takes longer than `seconds`, the process is killed."""
        subject = f"the pipeline's {hook} hook"
        reply = self._exchange((hook, seconds, arguments), seconds, subject)
        if reply.is_invalid:
            raise InvalidRequestError(reply.problem)
        if reply.problem is not None:
            raise HookFailedError(f"{subject} {reply.problem}", reply.details)
        return reply.value

    def kill(self) -> None:
        """Ends it, with any programs that its hook has started. Any thread may call this."""
        self._is_killed = True
        descendants = []
        if self._process.poll() is None:
            with suppress(psutil.Error):
                descendants = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        # This wakes a thread that waits for a reply, even if a forked process still has the other end.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self._process.wait()

    def _exchange(self, message: object, seconds: float, subject: str) -> Reply:
        timer = threading.Timer(seconds, self.kill)
        timer.daemon = True
        timer.start()
        try:
            self._connection.send(message)
            return self._connection.recv()
        except (EOFError, OSError):
            if self._is_killed:
                raise HookFailedError(f"{subject} took longer than its limit of {seconds:g} s") from None
            self.kill()
            raise HookFailedError(f"{subject} crashed ({_describe_exit(self._process.returncode)})") from None
        finally:
            timer.cancel()


def _describe_exit(status: int) -> str:
    if status < 0:
        return signal.strsignal(-status) or f"signal {-status}"
    return f"exit status {status}"


def _python() -> str:
    """Triton embeds Python, so `sys.executable` is only a guess from PATH, and may be of another version."""
    python = Path(sys.exec_prefix, f"bin/python{sys.version_info.major}.{sys.version_info.minor}")
    if python.exists():
        return str(python)
    return sys.executable
