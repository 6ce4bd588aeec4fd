"""`ops gateway`, which serves the APIs in front of several servers."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from ..deployment.requirements import require_server_extra
from .options import repository_option
from .options.gateway import GatewayFlags, describe_gateway, gateway_options


@click.command()
@click.option("--url", "urls", metavar="URL", multiple=True, help="A replica, as grpc://HOST:PORT. Repeatable.")
@click.option("--service", metavar="URL", help="As grpc://NAME:PORT: each address of that name is a replica.")
@repository_option
@gateway_options
def gateway(urls: tuple[str, ...], service: str | None, repository: Path, **values: Any) -> None:
    """Serve the OpenAI API and the web page in front of several servers, until Ctrl-C."""
    if not urls and not service:
        raise click.UsageError("Name the servers with --url or --service.")
    if service and not service.startswith(("grpc://", "http://")):
        raise click.BadParameter("write grpc://NAME:PORT or http://NAME:PORT", param_hint="--service")
    require_server_extra()
    from ..gateway.access import parse_host_names
    from ..gateway.factory import create_gateway
    from ..gateway.log.output import log_message

    flags = GatewayFlags.take(values)
    host_names = parse_host_names([flags.host, *flags.allow_host])
    listener = flags.listen(repository)
    with (
        flags.logging(),
        flags.open_state(repository) as state,
        suppress(KeyboardInterrupt),
        create_gateway(listener, state, host_names, urls, service) as running,
    ):
        click.echo(f"Ready.\n{describe_gateway(running.url, state)}\nTry: curl {running.url}/health/ready")
        # The first Ctrl-C ends this loop, and a second one ends the draining.
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(1)
                running.require_alive()
        log_message("Answering the open requests; interrupt again to stop at once")
        running.drain()
