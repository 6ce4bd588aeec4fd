from contextlib import suppress
from pathlib import Path

import click

from ..client.fields import DEFAULT_MAX_WAIT
from ..export.target import Report
from .options import parse_seconds, repository_option, require_server_extra, tell
from .server import control

_PORT = click.IntRange(0, 65535)


@click.command()
@repository_option
@click.option("--triton-host", metavar="HOST", default="127.0.0.1", show_default=True, help="Where Triton listens.")
@click.option("--http-port", type=_PORT, metavar="PORT", default=8000, show_default=True, help="0 picks a free one.")
@click.option("--grpc-port", type=_PORT, metavar="PORT", default=8001, show_default=True, help="0 picks a free one.")
@click.option("--metrics-port", type=_PORT, metavar="PORT", default=8002, show_default=True, help="0 picks a free one.")
@click.option(
    "--max-wait",
    type=parse_seconds,
    metavar="SECONDS",
    default=DEFAULT_MAX_WAIT,
    show_default=True,
    help="A request that would take longer, queue included, is refused at once, unless the server is idle.",
)
@click.option("--allow-cpu", is_flag=True, help="Run a GPU's pipeline on the CPU, slowly, if it can't use a GPU here.")
@click.option("--verbose", is_flag=True, help="Show all of Triton's log, not just its warnings and errors.")
def serve(
    repository: Path,
    triton_host: str,
    http_port: int,
    grpc_port: int,
    metrics_port: int,
    max_wait: float,
    allow_cpu: bool,
    verbose: bool,
) -> None:
    """Serve a repository with Triton, until Ctrl-C."""
    require_server_extra()
    from .server.triton_server import TritonServer

    ports = {"http": http_port, "grpc": grpc_port, "metrics": metrics_port}
    server = TritonServer(repository, triton_host, ports, tell, verbose, allow_cpu, max_wait)
    if not triton_host.startswith("127.") and triton_host not in ("localhost", "::1"):
        tell(f"Warning: Triton has no access control or body limit, and anyone who reaches {triton_host} can stop it.")
    tell(f"Starting {server.triton.description}")
    for pipeline in server.first_pipelines:
        tell(f"Loading and warming {pipeline.manifest.name}, run by {pipeline.placement.description}")

    def carry_out(action: str, name: str | None, say: Report) -> None:
        def say_and_log(news: str) -> None:
            tell(news)
            say(news)

        server.unload(str(name), say_and_log) if action == "unload" else server.reload(name, say_and_log)

    with suppress(KeyboardInterrupt), server, control.listening(repository, carry_out):
        first = server.first_pipelines[0].manifest
        prompt = "a red circle on a blue background" if first.source == "demo" else "a lighthouse at dawn"
        name = "" if first.name == "sd" else f" --name {first.name}"
        click.echo(
            f"Ready.\n"
            f"  HTTP     {server.url('http')}\n"
            f"  gRPC     {server.url('grpc')}\n"
            f"  Metrics  {server.url('metrics')}/metrics\n"
            f'Try: ops query "{prompt}" --url {server.url("http")}{name}'
        )
        with suppress(KeyboardInterrupt):
            server.watch()
        server.drain()
