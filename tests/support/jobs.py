"""Stored jobs and keys, as a caller and an operator use them."""

import socket
from contextlib import contextmanager
from types import SimpleNamespace

from sdtriton.gateway.factory import create_gateway, open_state
from sdtriton.gateway.store.keys import new_secret
from sdtriton.gateway.store.store import Store, StoreLocation

from .gateway import GENERATIONS, QUICK, http
from .load import wait_until

ASYNC = {"Prefer": "respond-async"}
# Nothing listens on it, so a gateway over it runs no job.
NO_TRITON = "grpc://127.0.0.1:1"


@contextmanager
def gateway_here(url, folder, limits=None, default_secret=None):
    """A gateway in the test's own process, over the Triton at `url`. It starts at once, and shows its store."""
    with (
        open_state(Store(StoreLocation(folder), limits), default_secret) as state,
        create_gateway(socket.create_server(("127.0.0.1", 0)), state, (), [url]) as gateway,
    ):

        def add_key(name, **settings):
            """Returns a client that has the key."""
            secret = new_secret()
            state.store.keys.add(name, secret, **settings)
            wait_until(lambda: state.keys.find(secret))
            clients.append(http(running, headers={"Authorization": f"Bearer {secret}"}))
            clients[-1].secret = secret
            return clients[-1]

        running = SimpleNamespace(
            gateway=gateway.url, app=gateway.app, store=state.store, keys=state.keys, add_key=add_key
        )
        running.api = http(running)
        clients = [running.api]
        try:
            yield running
        finally:
            for client in clients:
                client.close()


def submit(api, headers=None, **fields):
    """Returns the job's path."""
    response = api.post(GENERATIONS, json={**QUICK, **fields}, headers={**ASYNC, **(headers or {})})
    assert response.status_code == 202, response.text
    return response.headers["Location"]


def collect(api, path, **options):
    return wait_until(lambda: (response := api.get(f"{path}/result", **options)).status_code != 202 and response)


def state_of(api, path):
    return api.get(path).json()["state"]
