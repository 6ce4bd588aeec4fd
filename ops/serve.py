"""`ops serve`, which runs Triton and the gateway in front of it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..client.address import is_loopback, local_url
from ..client.errors import SdtritonError
from ..client.fields import DEFAULT_MAX_WAIT, DEFAULT_NAME
from ..client.reporting import Report
from ..deployment.requirements import require_server_extra
from ..pipeline.spec.manifest import DEMO_MODELS
from ..supervisor import control_socket
from ..supervisor.ports import claim_ports, listen
from .options import PORT, parse_seconds, repository_option
from .options.gateway import GatewayFlags, describe_gateway, gateway_options
from .options.on_demand import EXPORT_OPTIONS, ensure_exported, typed_flags

if TYPE_CHECKING:
    from ..gateway.factory import LocalGateways
    from ..supervisor.serving_record import ServingRecord
    from ..supervisor.triton_server import TritonServer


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
def serve(
    repository: Path,
    model: str | None,
    triton_host: str,
    http_port: int,
    grpc_port: int,
    metrics_port: int,
    max_wait: float,
    allow_cpu: bool,
    **values: Any,
) -> None:
    """Serve a repository with Triton, the OpenAI API and a web page, until Ctrl-C."""
    flags = GatewayFlags.take(values)
    export_flags = _read_export_flags(model, values)
    require_server_extra()
    from ..gateway.access import parse_host_names
    from ..gateway.factory import run_local_gateways
    from ..model_repository.repository import open_repository, pipeline_names
    from ..supervisor.serving_record import ServingRecord
    from ..supervisor.triton_server import TritonServer

    # The ports are claimed before anything slow starts.
    api_listener = flags.listen(repository)
    http_listener = listen(triton_host, http_port, "--triton-host", "--http-port")
    http_url = local_url("http", triton_host, http_listener.getsockname()[1])
    triton_ports = {"grpc": grpc_port, "metrics": metrics_port}
    if model:
        _require_triton_can_start(triton_host, triton_ports)
    elif not pipeline_names(repository):
        # This says what is wrong, before a store is made in a folder that is no repository.
        open_repository(repository)

    with flags.logging(), flags.open_state(repository) as state:
        record, exported_name = ServingRecord(repository, _log), None
        if model:
            exported_name = _export_for_serving(model, repository, export_flags, record)

        host_names = parse_host_names([flags.host, *flags.allow_host, triton_host])
        with _resuming(record, repository):
            server = TritonServer(
                repository, triton_host, triton_ports, _log, flags.verbose, allow_cpu, max_wait, record=record
            )
            _announce_start(server, triton_host)
            with (
                suppress(KeyboardInterrupt),
                run_local_gateways(api_listener, http_listener, state, host_names, server.url("grpc")) as gateways,
                server,
                control_socket.listening(repository, partial(_run_deploy_command, server)),
            ):
                addresses = describe_gateway(gateways.api.url, state)
                _serve_until_stopped(
                    server, gateways, record, partial(_announce_ready, server, addresses, http_url, exported_name)
                )


serve.params.extend(EXPORT_OPTIONS)


def _log(message: str) -> None:
    from ..gateway.log.output import log_message

    log_message(message)


def _serve_until_stopped(
    server: "TritonServer", gateways: "LocalGateways", record: "ServingRecord", announce: Callable[[], None]
) -> None:
    """The first Ctrl-C ends the watching, and a second one ends the draining."""
    with gateways.supervised():
        announce()
        with suppress(KeyboardInterrupt):
            server.watch()
    # It was asked to stop, so this is no crash even if it is killed while it drains.
    record.delete()
    _log("Stopping, on a signal")
    gateways.api.stop_background_work()
    server.drain(partial(gateways.is_answering, arrived_before=time.monotonic()))


def _read_export_flags(model: str | None, export_values: dict[str, Any]) -> dict[str, str]:
    """Returns the export flags that the user typed, and checks that they come with a --model."""
    export_flags = typed_flags(click.get_current_context(), export_values)
    if model == "":
        raise click.BadParameter("it is empty", param_hint="--model")
    if export_flags and not model:
        raise click.UsageError(f"{next(iter(export_flags))} is for exporting, so it needs --model.")
    return export_flags


def _require_triton_can_start(host: str, ports: dict[str, int]) -> None:
    """Raises for what would stop the server, so that the user hears of it before an export of many minutes."""
    from ..runtime.numpy_check import require_numpy_1
    from ..supervisor.installation import find_triton

    claim_ports(host, ports)
    require_numpy_1()
    find_triton()


def _export_for_serving(model: str, repository: Path, flags: dict[str, str], record: "ServingRecord") -> str:
    """Returns the name of the model's pipeline. If it had to be exported, that version is served even after a crash."""
    from ..model_repository.repository import exported_pipelines, open_pipeline

    before = {manifest.name: manifest.version for manifest in exported_pipelines(repository, replaced="")}
    name = ensure_exported(model, repository, flags)
    number, resumed = open_pipeline(repository, name).number, record.left_by_crash
    if resumed is not None and (number != before.get(name) or name not in resumed):
        resumed[name] = number
    return name


@contextmanager
def _resuming(record: "ServingRecord", repository: Path) -> Iterator[None]:
    """Goes around the server's life. After a crash, it says if the server is not on the current exports."""
    from ..model_repository.repository import exported_pipelines, pipeline_names

    if not (record.left_by_crash or {}).keys() & pipeline_names(repository):
        # Nothing that was served is there any more, so there is nothing to come back on.
        record.left_by_crash = None
    current = {manifest.name: manifest.version for manifest in exported_pipelines(repository, replaced="")}
    is_behind = record.left_by_crash not in (None, current)
    if record.left_by_crash and not is_behind:
        _log("The last server here did not stop cleanly")
    if is_behind:
        _log(
            "The last server here did not stop cleanly, so this one serves the same versions as that did; "
            "`ops deploy reload` brings in the later exports."
        )
    try:
        yield
    except SdtritonError as error:
        if is_behind:
            raise SdtritonError(f"{error}\nTo start on the current exports, delete {record.path}") from error
        raise
    record.delete()


def _announce_start(server: "TritonServer", triton_host: str) -> None:
    if not is_loopback(triton_host):
        _log(f"Warning: Triton's ports have no key, so anyone who reaches {triton_host} can use or stop it.")
    _log(f"Starting {server.triton.description}")
    for pipeline in server.first_pipelines:
        _log(f"Loading and warming {pipeline.title}, run by {pipeline.placement.description}")


def _announce_ready(server: "TritonServer", gateway_addresses: str, http_url: str, name: str | None) -> None:
    """Prints the addresses, and a command to try on the named pipeline, or with no name, on the first."""
    manifest = next(each.manifest for each in server.first_pipelines if name in (None, each.manifest.name))
    prompt = "a red circle on a blue background" if manifest.source in DEMO_MODELS else "a lighthouse at dawn"
    example = f'ops query "{prompt}" --url {http_url}'
    if manifest.name != DEFAULT_NAME:
        example += f" --name {manifest.name}"
    click.echo(
        f"Ready.\n"
        f"{gateway_addresses}\n"
        f"  HTTP     {http_url}\n"
        f"  gRPC     {server.url('grpc')}\n"
        f"  Metrics  {server.url('metrics')}/metrics\n"
        f"Try: {example}"
    )


def _run_deploy_command(server: "TritonServer", action: str, name: str | None, report: Report) -> None:
    """Carries out an `ops deploy` command. Its progress goes both to that command and to this log."""

    def report_and_log(line: str) -> None:
        _log(line)
        report(line)

    causes = {"follow": "rollback", "release": "remove"}
    command = f"`ops deploy {causes.get(action, action)}`"
    _log(f"{command} was run for {name or 'all pipelines'}")
    try:
        if action == "reload":
            server.reload(name, report_and_log)
        else:
            actions = {"unload": server.unload, "follow": server.follow, "release": server.release}
            actions[action](str(name), report_and_log)
    except SdtritonError as error:
        _log(f"Warning: {command} failed: {error}")
        raise
