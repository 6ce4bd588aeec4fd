import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from ..client.fields import DEFAULT_MAX_WAIT, DEFAULT_NAME
from ..client.reporting import Report
from ..client.transport import is_loopback, local_url
from ..deployment.requirements import require_server_extra
from ..supervisor import control_socket
from ..supervisor.ports import claim_ports, listen
from .gateway import gateway_options, open_door
from .options import PORT, parse_seconds, repository_option, tell
from .options.on_demand import EXPORT_OPTIONS, ensure_exported, typed_flags


@click.command()
@repository_option
@click.option(
    "--model",
    metavar="M",
    help="Export this model first, unless the repository holds it: a Hugging Face id, a folder, a file or `demo`.",
)
@gateway_options
@click.option(
    "--triton-host",
    metavar="HOST",
    default="127.0.0.1",
    show_default=True,
    help="Where Triton's own ports listen, with no key.",
)
@click.option("--http-port", type=PORT, metavar="PORT", default=8000, show_default=True, help="0 picks a free one.")
@click.option("--grpc-port", type=PORT, metavar="PORT", default=8001, show_default=True, help="0 picks a free one.")
@click.option("--metrics-port", type=PORT, metavar="PORT", default=8002, show_default=True, help="0 picks a free one.")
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
    model: str | None,
    host: str,
    api_port: int,
    no_auth: bool,
    allow_host: tuple[str, ...],
    triton_host: str,
    http_port: int,
    grpc_port: int,
    metrics_port: int,
    max_wait: float,
    allow_cpu: bool,
    verbose: bool,
    **export_values: Any,
) -> None:
    """Serve a repository with Triton, the OpenAI API and a web page, until Ctrl-C."""
    export_flags = typed_flags(click.get_current_context(), export_values)
    if model == "":
        raise click.BadParameter("it is empty", param_hint="--model")
    if export_flags and not model:
        raise click.UsageError(f"{next(iter(export_flags))} is for exporting, so it needs --model.")
    require_server_extra()
    from ..runtime.numpy_check import require_numpy_1
    from ..supervisor.installation import find_triton
    from ..supervisor.triton_server import TritonServer

    door = open_door(host, api_port, no_auth, (*allow_host, triton_host))
    http_listener = listen(triton_host, http_port, "--triton-host", "--http-port")
    http_url = local_url("http", triton_host, http_listener.getsockname()[1])
    ports = {"grpc": grpc_port, "metrics": metrics_port}
    wanted = None
    if model:
        # What would stop the server is named before an export of many minutes.
        claim_ports(triton_host, ports)
        require_numpy_1()
        find_triton()
        wanted = ensure_exported(model, repository, export_flags)
    server = TritonServer(repository, triton_host, ports, tell, verbose, allow_cpu, max_wait)
    if not is_loopback(triton_host):
        tell(f"Warning: Triton's ports have no key, so anyone who reaches {triton_host} can use or stop it.")
    tell(f"Starting {server.triton.description}")
    for pipeline in server.first_pipelines:
        tell(f"Loading and warming {pipeline.manifest.name}, run by {pipeline.placement.description}")

    def run_command(action: str, name: str | None, report: Report) -> None:
        def report_and_log(line: str) -> None:
            tell(line)
            report(line)

        if action == "unload":
            server.unload(str(name), report_and_log)
        else:
            server.reload(name, report_and_log)

    with (
        suppress(KeyboardInterrupt),
        door.gateway([server.url("grpc")]) as gateway,
        door.triton_http(http_listener, server.url("grpc")) as triton_http,
        server,
        control_socket.listening(repository, run_command),
    ):
        first = next(each.manifest for each in server.first_pipelines if wanted in (None, each.manifest.name))
        prompt = "a red circle on a blue background" if first.source == "demo" else "a lighthouse at dawn"
        name = "" if first.name == DEFAULT_NAME else f" --name {first.name}"
        gateway.replicas.restarts.are_supervised = True
        click.echo(
            f"Ready.\n"
            f"{door.addresses}\n"
            f"  HTTP     {http_url}\n"
            f"  gRPC     {server.url('grpc')}\n"
            f"  Metrics  {server.url('metrics')}/metrics\n"
            f'Try: ops query "{prompt}" --url {http_url}{name}'
        )
        try:
            with suppress(KeyboardInterrupt):
                server.watch()
        finally:
            gateway.replicas.restarts.are_supervised = False
        closed_at = time.monotonic()
        server.drain(lambda: gateway.is_answering(closed_at) or triton_http.is_answering(closed_at))


serve.params.extend(EXPORT_OPTIONS)
