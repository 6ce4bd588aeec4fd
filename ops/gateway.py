"""`ops gateway`, and the gateway's flags, which `ops serve` has too."""

import re
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import click

from ..client.transport import is_loopback, local_url
from ..deployment.requirements import require_server_extra
from ..supervisor.ports import listen
from .options import KEY_VARIABLE, PORT, read_key, tell

if TYPE_CHECKING:
    from ..gateway.server import Gateway

_OPTIONS = (
    click.option(
        "--host",
        metavar="HOST",
        default="127.0.0.1",
        show_default=True,
        help=f"Where the gateway listens. Beyond loopback it needs {KEY_VARIABLE}, or --no-auth.",
    ),
    click.option("--api-port", type=PORT, metavar="PORT", default=8080, show_default=True, help="0 picks a free one."),
    click.option("--no-auth", is_flag=True, help="Listen beyond loopback even with no key. A key that is set holds."),
    click.option(
        "--allow-host", metavar="NAME", multiple=True, help="A public name to answer to without a key. Repeatable."
    ),
)


def gateway_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclass(frozen=True)
class Door:
    """The gateway's port, which is claimed before anything slow starts."""

    listener: socket.socket
    host_names: tuple[str, ...]

    @property
    def url(self) -> str:
        return local_url("http", *self.listener.getsockname()[:2])

    @property
    def addresses(self) -> str:
        return f"  Page     {self.url}\n  OpenAI   {self.url}/v1{', with your key' if read_key() else ''}"

    def gateway(self, urls: Sequence[str], service: str | None = None, peers: str | None = None) -> "Gateway":
        from ..gateway.access import Access
        from ..gateway.app import make_app
        from ..gateway.openai_api.peers import Peers
        from ..gateway.replicas import Replicas
        from ..gateway.server import Gateway

        with_peers = partial(make_app, peers=Peers(peers) if peers else None)
        return Gateway(self.listener, with_peers, Replicas(urls, service), Access(read_key(), self.host_names))

    def triton_http(self, listener: socket.socket, url: str) -> "Gateway":
        """Triton's own HTTP port. It has the gateway's checks and limits, but no key."""
        from ..gateway.access import Access
        from ..gateway.app import make_triton_app
        from ..gateway.replicas import Replicas
        from ..gateway.server import Gateway

        return Gateway(listener, make_triton_app, Replicas([url], reruns=False), Access(None, self.host_names))


def open_door(host: str, port: int, no_auth: bool, allowed: Sequence[str]) -> Door:
    if not (read_key() or no_auth or is_loopback(host)):
        raise click.UsageError(f"Others can reach --host {host}, so set {KEY_VARIABLE} to a key, or pass --no-auth.")
    # Users paste a whole address.
    names = (re.sub(r"^\w+://|(:\d+)?/?$", "", name).lower() for name in (host, *allowed))
    return Door(listen(host, port, "--host", "--api-port"), tuple(names))


@click.command()
@click.option("--url", "urls", metavar="URL", multiple=True, help="A replica, as grpc://HOST:PORT. Repeatable.")
@click.option("--service", metavar="URL", help="As grpc://NAME:PORT: each address of that name is a replica.")
@click.option(
    "--peers",
    metavar="URL",
    help="As http://NAME:PORT: each address of that name is a gateway to ask for pictures.",
)
@gateway_options
def gateway(
    urls: tuple[str, ...],
    service: str | None,
    peers: str | None,
    host: str,
    api_port: int,
    no_auth: bool,
    allow_host: tuple[str, ...],
) -> None:
    """Serve the OpenAI API and the web page in front of several servers, until Ctrl-C."""
    if not urls and not service:
        raise click.UsageError("Name the servers with --url or --service.")
    if service and not service.startswith(("grpc://", "http://")):
        raise click.BadParameter("write grpc://NAME:PORT or http://NAME:PORT", param_hint="--service")
    if peers and not peers.startswith("http://"):
        raise click.BadParameter("write http://NAME:PORT", param_hint="--peers")
    require_server_extra()
    door = open_door(host, api_port, no_auth, allow_host)
    with suppress(KeyboardInterrupt), door.gateway(urls, service, peers) as running:
        click.echo(f"Ready.\n{door.addresses}\nTry: curl {door.url}/health/ready")
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(1)
                running.require_alive()
        tell("Answering the open requests; interrupt again to stop at once")
        running.drain()
