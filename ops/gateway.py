"""`ops gateway`, and the gateway's flags, which `ops serve` has too."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress

import click

from ..client.address import is_loopback
from ..deployment.requirements import require_server_extra
from ..supervisor.ports import listen
from .options import KEY_VARIABLE, PORT, print_progress, read_key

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
    """Adds the gateway's flags to a command."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def open_api_port(host: str, port: int, no_auth: bool) -> socket.socket:
    """Listens on the gateway's port. Beyond loopback, that takes a key or --no-auth."""
    if not (read_key() or no_auth or is_loopback(host)):
        raise click.UsageError(f"Others can reach --host {host}, so set {KEY_VARIABLE} to a key, or pass --no-auth.")
    return listen(host, port, "--host", "--api-port")


def describe_gateway(url: str) -> str:
    """Returns the lines of the "Ready." message that give the gateway's addresses."""
    key_note = ", with your key" if read_key() else ""
    return f"  Page     {url}\n  OpenAI   {url}/v1{key_note}"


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
    from ..gateway.access import AccessConfig, parse_host_names
    from ..gateway.factory import create_gateway

    listener = open_api_port(host, api_port, no_auth)
    access = AccessConfig(read_key(), parse_host_names([host, *allow_host]))
    with suppress(KeyboardInterrupt), create_gateway(listener, access, urls, service, peers) as running:
        click.echo(f"Ready.\n{describe_gateway(running.url)}\nTry: curl {running.url}/health/ready")
        # The first Ctrl-C ends this loop, and a second one ends the draining.
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(1)
                running.require_alive()
        print_progress("Answering the open requests; interrupt again to stop at once")
        running.drain()
