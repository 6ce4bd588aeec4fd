"""Connections that say nothing, on a gateway in this process with no Triton behind it."""

import select
import socket
from contextlib import ExitStack, contextmanager

import pytest
from starlette.responses import Response

from sdtriton.gateway import server
from sdtriton.gateway.context import GatewayContext
from sdtriton.gateway.http import connections
from sdtriton.gateway.keys.meter import UsageMeter
from support.load import wait_until

GET = b"GET /%s HTTP/1.1\r\nHost: localhost\r\n\r\n"


async def app(scope, receive, send):
    if scope["path"] == "/wait":
        while (await receive())["type"] != "http.disconnect":
            pass
    await Response(bytes(2**25 if scope["path"] == "/large" else 1))(scope, receive, send)


@contextmanager
def serving():
    def connect(sent=b""):
        connection = stack.enter_context(socket.create_connection(listener.getsockname(), timeout=30))
        connection.sendall(sent)
        return connection

    listener = socket.create_server(("127.0.0.1", 0))
    with server.Gateway(listener, app, GatewayContext([], UsageMeter())) as gateway, ExitStack() as stack:
        yield gateway, connect


def is_closed(connection):
    try:
        return bool(select.select([connection], [], [], 0)[0]) and not connection.recv(4096)
    except ConnectionError:
        return True


def test_at_the_limit_the_longest_silent_makes_room_and_no_open_request_does(monkeypatch):
    monkeypatch.setattr(server, "max_connections", lambda: 3)
    with serving() as (gateway, connect):
        waiting, oldest, newer = connect(GET % b"wait"), connect(b"G"), connect(b"G")
        wait_until(lambda: len(gateway._server.server_state.tasks) == 1)
        latest = connect(GET % b"")
        assert b"200" in latest.recv(4096) and wait_until(lambda: is_closed(oldest)) and not is_closed(newer)
        newer.sendall((GET % b"wait")[1:])
        latest.sendall(GET % b"wait")
        wait_until(lambda: len(gateway._server.server_state.tasks) == 3)
        assert b"503" in connect(b"G").recv(4096) and not is_closed(waiting)


def test_a_flood_closes_no_connection_that_a_caller_is_about_to_use(monkeypatch):
    monkeypatch.setattr(server, "max_connections", lambda: 8)
    with serving() as (_, connect):
        kept = connect(GET % b"")
        wait_until(lambda: kept.recv(4096).endswith(b"\0"))
        about_to_speak, flood = connect(), [connect(b"G") for _ in range(30)]
        wait_until(lambda: is_closed(flood[20]))
        about_to_speak.sendall(GET % b"")
        assert b"200" in about_to_speak.recv(4096) and not is_closed(kept)


@pytest.mark.parametrize("trickles", [False, True])
def test_a_request_that_never_comes_is_not_waited_for(monkeypatch, trickles):
    monkeypatch.setattr(connections, "FIRST_REQUEST_SECONDS", 0.3)
    with serving() as (_, connect):
        waiting, silent = connect(GET % b"wait"), connect(b"GET / HTTP/1.1\r\nHost: " * trickles)
        wait_until(lambda: is_closed(silent) or (trickles and not silent.send(b"a")), 10)
        assert not is_closed(waiting)


def test_an_answer_that_is_never_read_is_dropped(monkeypatch):
    monkeypatch.setattr(connections, "_UNREAD_SECONDS", 0.3)
    with serving() as (gateway, connect):
        connect(GET % b"large")
        wait_until(lambda: gateway.is_answering(0))
        assert wait_until(lambda: not gateway.is_answering(0), 10)
