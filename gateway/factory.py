"""Builds the gateways that `ops gateway` and `ops serve` run."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from .access import AccessConfig
from .app import create_app, create_triton_app
from .context import GatewayContext
from .server import Gateway


def create_gateway(
    listener: socket.socket,
    access: AccessConfig,
    urls: Sequence[str],
    service: str | None = None,
    peers_url: str | None = None,
) -> Gateway:
    """Builds a gateway with every API and the web page. The last three arguments are `ops gateway`'s flags."""
    context = GatewayContext(urls, service)
    return Gateway(listener, create_app(context, access, peers_url), context)


def create_triton_http_gateway(listener: socket.socket, access: AccessConfig, grpc_url: str) -> Gateway:
    """Builds the gateway that stands in for Triton's HTTP port. Like that port, it has no key and never retries."""
    context = GatewayContext([grpc_url], retries=False)
    return Gateway(listener, create_triton_app(context, replace(access, key=None)), context)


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
    api_listener: socket.socket, http_listener: socket.socket, access: AccessConfig, grpc_url: str
) -> Iterator[LocalGateways]:
    """Serves the API's port and Triton's HTTP port while the block lasts. Triton need not be up yet."""
    with (
        create_gateway(api_listener, access, [grpc_url]) as api,
        create_triton_http_gateway(http_listener, access, grpc_url) as triton_http,
    ):
        yield LocalGateways(api, triton_http)
