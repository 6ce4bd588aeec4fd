"""Builds the gateways that `ops gateway` and `ops serve` run."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ..client.tracing import tracer_provider
from .access import AccessConfig
from .app import create_app, create_triton_app
from .context import GatewayContext
from .jobs.background import BackgroundWork
from .jobs.runner import JobRunner
from .jobs.stored_jobs import StoredJobs
from .jobs.submission import JobSubmitter
from .keys.cache import KeyCache
from .keys.meter import UsageMeter
from .keys.sync import syncing
from .server import Gateway
from .store.store import Store


@dataclass(frozen=True)
class GatewayState:
    """What the gateways of one process share."""

    store: Store
    keys: KeyCache
    meter: UsageMeter


@contextmanager
def open_state(store: Store, default_secret: str | None) -> Iterator[GatewayState]:
    """Takes over the store, and closes it when the block ends. `default_secret` is SDTRITON_API_KEY."""
    tracer_provider()
    with store:
        state = GatewayState(store, KeyCache(store.keys, default_secret), UsageMeter())
        with syncing(store, state.keys, state.meter):
            yield state


def create_gateway(
    listener: socket.socket,
    state: GatewayState,
    host_names: tuple[str, ...],
    urls: Sequence[str],
    service: str | None = None,
) -> Gateway:
    """Builds a gateway with every API and the web page. The last two arguments are `ops gateway`'s flags."""
    store, keys = state.store, state.keys
    context = GatewayContext(urls, state.meter, service)
    context.stored_jobs = StoredJobs(store, context.pool)
    runner = JobRunner(store, keys, state.meter, context.pool, context.dispatcher)
    app = create_app(context, AccessConfig(keys, host_names), store, JobSubmitter(store, keys, runner.wake))
    return Gateway(listener, app, context, BackgroundWork(store, keys, runner))


def create_triton_http_gateway(
    listener: socket.socket, meter: UsageMeter, host_names: tuple[str, ...], grpc_url: str
) -> Gateway:
    """Builds the gateway that stands in for Triton's HTTP port. Like that port, it has no key and never retries."""
    context = GatewayContext([grpc_url], meter, retries=False)
    return Gateway(listener, create_triton_app(context, AccessConfig(None, host_names)), context)


@dataclass(frozen=True)
class LocalGateways:
    """The two gateways that `ops serve` runs in front of its own Triton."""

    api: Gateway
    triton_http: Gateway

    @contextmanager
    def supervised(self) -> Iterator[None]:
        """Marks the time in which Triton is restarted after a fault, so that the API's requests wait for it."""
        restarts = self.api.context.dispatcher.restarts
        restarts.are_supervised = True
        try:
            yield
        finally:
            restarts.are_supervised = False

    def is_answering(self, arrived_before: float) -> bool:
        return self.api.is_answering(arrived_before) or self.triton_http.is_answering(arrived_before)


@contextmanager
def run_local_gateways(
    api_listener: socket.socket,
    http_listener: socket.socket,
    state: GatewayState,
    host_names: tuple[str, ...],
    grpc_url: str,
) -> Iterator[LocalGateways]:
    """Serves the API's port and Triton's HTTP port while the block lasts. Triton need not be up yet."""
    with (
        create_gateway(api_listener, state, host_names, [grpc_url]) as api,
        create_triton_http_gateway(http_listener, state.meter, host_names, grpc_url) as triton_http,
    ):
        yield LocalGateways(api, triton_http)
