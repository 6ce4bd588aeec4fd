"""`ops status`: shows a running server's pipelines and their load."""

import json
import sys
import time
from contextlib import suppress
from typing import Any

import click

from ..client import Client, SdtritonError, UnavailableError
from ..client.schemas import Load
from .options import json_option, read_key, url_option

# The inputs that turn on an approximate optimisation. A value of 1 is off.
_APPROXIMATIONS = ("guidance_cutoff", "cache_interval")


@click.command()
@url_option
@click.option("--watch", is_flag=True, help="Show it again every second, until Ctrl-C.")
@json_option
def status(url: str, watch: bool, as_json: bool) -> None:
    """Show whether a server is ready, and each pipeline's version, defaults, limits, load and bottleneck."""
    with Client(url, timeout=10, api_key=read_key()) as client:
        if watch:
            with suppress(KeyboardInterrupt):
                _watch(client, url, as_json)
            return
        server_status = client.status()
    if as_json:
        click.echo(json.dumps(server_status, indent=2))
    else:
        click.echo(_describe_server(server_status, url))
    if not server_status["ready"]:
        raise UnavailableError("The server is not ready; see its log")


def _watch(client: Client, url: str, as_json: bool) -> None:
    while True:
        try:
            server_status = client.status()
        except SdtritonError as error:
            # The server may be restarting, so the watch goes on.
            server_status = {"ready": False, "error": str(error)}
        if as_json:
            click.echo(json.dumps(server_status))
        else:
            _start_new_screen()
            click.echo(
                f"{time.strftime('%H:%M:%S')}  {server_status.get('error') or _describe_server(server_status, url)}"
            )
        time.sleep(1)


def _start_new_screen() -> None:
    if sys.stdout.isatty():
        click.clear()
    else:
        click.echo()


def _describe_server(server_status: dict[str, Any], url: str) -> str:
    readiness = "ready" if server_status["ready"] else "not ready"
    lines = [f"Triton {server_status['triton_version']} at {url} is {readiness}"]
    for name, pipeline in server_status["pipelines"].items():
        rows = _describe_pipeline(pipeline) | _describe_load(pipeline["load"])
        lines += ["", name]
        lines += [f"  {label:<12}{text}" for label, text in rows.items() if text]
    return "\n".join(lines)


def _describe_pipeline(pipeline: dict[str, Any]) -> dict[str, str]:
    """Returns the table's rows about what the pipeline is, by their labels. A row with no text is not shown."""
    defaults = pipeline["defaults"]
    safety_checker = "a safety checker" if pipeline["safety_checker"] else "no safety checker"
    # Under stock Triton the description is the one in the repository, and format 1's has no `fallbacks` or `version`.
    fallbacks = pipeline.get("fallbacks", {})
    return {
        "version": str(pipeline.get("version", 1)),
        "model": f"{pipeline['source']} ({pipeline['target']}, {pipeline['precision']})",
        "family": f"{pipeline['family']}, with {safety_checker}",
        "adapters": ", ".join(pipeline["adapters"]),
        "vae": _describe_vae(pipeline),
        "runs": _describe_engines(pipeline),
        "fallback": "; ".join(f"PyTorch runs the {graph}: {reason}" for graph, reason in fallbacks.items()),
        "defaults": _describe_defaults(pipeline),
        "shortcuts": ", ".join(f"{name} {defaults[name]:g}" for name in _APPROXIMATIONS if defaults[name] != 1),
        "limits": f"the area of {_format_size(pipeline['max_size'])}, {pipeline['max_batch']} pictures a call",
    }


def _describe_vae(pipeline: dict[str, Any]) -> str:
    parts = []
    if pipeline["vae"]:
        parts.append(pipeline["vae"])
    if pipeline["vae_tile"]:
        parts.append(f"in tiles of {pipeline['vae_tile']} px")
    return ", ".join(parts)


def _describe_engines(pipeline: dict[str, Any]) -> str:
    text = f"with {pipeline['engine']} on {pipeline['runs_on']}"
    if pipeline["runs_on"] != pipeline["target"]:
        text += f", not on {pipeline['target']} (--allow-cpu)"
    # Format 1's description has no `engines` either.
    for graph, engine in pipeline.get("engines", {}).items():
        if engine != pipeline["engine"]:
            text += f", the {graph} with {engine}"
    return text


def _describe_defaults(pipeline: dict[str, Any]) -> str:
    defaults = pipeline["defaults"]
    scheduler = defaults["scheduler"]
    if scheduler == "default":
        scheduler = pipeline["default_scheduler_class"]
    return (
        f"{_format_size(pipeline['native_size'])}, {defaults['steps']} steps, guidance {defaults['guidance_scale']:g}, "
        f"strength {defaults['strength']:g} ({defaults['strength_with_mask']:g} with a mask), {scheduler}"
    )


def _describe_load(load: Load) -> dict[str, str]:
    """Returns the table's rows about how busy the pipeline is, by their labels."""
    cpu = load["cpu"]
    queued = "1 request" if load["queued"] == 1 else f"{load['queued']} requests"
    recent_traffic = (
        f"{load['pictures_a_minute']:.0f} pictures and {load['refusals_a_minute']:.0f} refusals a minute, "
        f"{load['rows_a_call']:.1f} rows a call"
    )
    return {
        "closed": load["closed"] or "",
        "requests": ", ".join(f"{count} {outcome}" for outcome, count in load["requests"].items()),
        "restarts": str(load["restarts"] or ""),
        "queue": f"{queued}, {load['backlog_seconds']:.1f} s of work; --max-wait is {load['max_wait']:g} s",
        "a picture": ", ".join(f"{stage} {seconds:.3g} s" for stage, seconds in load["timings"].items()),
        f"last {load['window_seconds']:.0f} s": recent_traffic,
        "device": ", ".join(f"{graph} {share:.0%}" for graph, share in load["busy"].items()),
        "cpu": f"server {cpu['server']:.0%}, other programs {cpu['others']:.0%}, idle {cpu['idle']:.0%}",
        "bottleneck": f"{load['bottleneck']}: {load['advice']}",
    }


def _format_size(size: list[int]) -> str:
    width, height = size
    return f"{width}x{height}"
