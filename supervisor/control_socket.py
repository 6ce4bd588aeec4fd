"""How `ops deploy reload` and the commands beside it reach the `ops serve` of a repository.

They use an abstract Unix socket named after the repository. It leaves no file behind, and no network can reach it.
"""

import hashlib
import json
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..client.errors import SdtritonError
from ..client.reporting import Report

# Takes the action, the pipeline's name and a way to report.
Handler = Callable[[str, str | None, Report], None]

IN_CONTAINER = "docker compose --project-name sdtriton exec triton ops deploy"
_MAX_SERVERS_PER_REPOSITORY = 64


@contextmanager
def listening(repository: Path, handler: Handler) -> Iterator[None]:
    """Passes commands to `handler` while the block lasts."""
    with socket.socket(socket.AF_UNIX) as listener:
        for address in _addresses(repository):
            with suppress(OSError):
                listener.bind(address)
                listener.listen()
                threading.Thread(target=_accept, args=(listener, handler), daemon=True).start()
                break
        yield


def send_command(repository: Path, action: str, name: str | None, report: Report) -> None:
    """As `send_to_any`, but it is an error if there is no server."""
    if not send_to_any(repository, action, name, report):
        raise SdtritonError(
            f"No `ops serve` of yours is serving {repository} here; pass its --repository.\n"
            f"For a container, run `{IN_CONTAINER} {action}`."
        )


def send_to_any(repository: Path, action: str, name: str | None, report: Report) -> bool:
    """Has each server of the repository carry out the action, one after another. Returns whether there was any."""
    reached = False
    for address in _addresses(repository):
        with socket.socket(socket.AF_UNIX) as connection:
            if connection.connect_ex(address) or not _is_trusted(connection):
                continue
            reached = True
            _send(connection, action=action, name=name)
            _read_replies(connection, report)
    return reached


def _read_replies(connection: socket.socket, report: Report) -> None:
    with connection.makefile(encoding="utf-8") as lines:
        for reply in map(json.loads, lines):
            if "error" in reply:
                raise SdtritonError(reply["error"])
            if "progress" not in reply:
                return
            report(reply["progress"])
    raise SdtritonError("The server stopped meanwhile; see its log")


def _accept(listener: socket.socket, handler: Handler) -> None:
    with suppress(OSError):
        while True:
            threading.Thread(target=_handle_connection, args=(listener.accept()[0], handler), daemon=True).start()


def _handle_connection(connection: socket.socket, handler: Handler) -> None:
    def reply(**message: object) -> None:
        # The work goes on if its caller has gone.
        with suppress(OSError):
            _send(connection, **message)

    with connection, connection.makefile(encoding="utf-8") as lines:
        if _peer_user(connection) not in (0, os.getuid()):
            return reply(error="Another user runs that server; run this as that user")
        try:
            request = json.loads(lines.readline(1000))
            handler(request["action"], request["name"], lambda line: reply(progress=line))
        except Exception as error:
            reply(error=str(error))
        else:
            reply(done=True)


def _addresses(repository: Path) -> list[str]:
    digest = hashlib.sha256(os.fsencode(repository.resolve())).hexdigest()[:32]
    return [f"\0sdtriton-{digest}-{number}" for number in range(_MAX_SERVERS_PER_REPOSITORY)]


def _is_trusted(connection: socket.socket) -> bool:
    return os.getuid() in (0, _peer_user(connection))


def _peer_user(connection: socket.socket) -> int:
    """The id of the user at the other end."""
    return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]


def _send(connection: socket.socket, **message: object) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")
