import json
import sys
import time
from contextlib import suppress
from typing import Any

import click

from ..client import Client, SdtritonError, UnavailableError
from .options import json_option, read_key, url_option

_SHORTCUTS = ("guidance_cutoff", "cache_interval")


@click.command()
@url_option
@click.option("--watch", is_flag=True, help="Show it again every second, until Ctrl-C.")
@json_option
def status(url: str, watch: bool, as_json: bool) -> None:
    """Show whether a server is ready, and each pipeline's defaults, limits, load and bottleneck."""
    with Client(url, timeout=10, api_key=read_key()) as client:
        if watch:
            with suppress(KeyboardInterrupt):
                _watch(client, url, as_json)
            return
        report = client.status()
    click.echo(json.dumps(report, indent=2) if as_json else _describe_server(report, url))
    if not report["ready"]:
        raise UnavailableError("The server is not ready; see its log")


def _watch(client: Client, url: str, as_json: bool) -> None:
    while True:
        try:
            report = client.status()
        except SdtritonError as error:
            # It may be restarting, which is worth watching.
            report = {"ready": False, "error": str(error)}
        if as_json:
            click.echo(json.dumps(report))
        else:
            click.clear() if sys.stdout.isatty() else click.echo()
            click.echo(f"{time.strftime('%H:%M:%S')}  {report.get('error') or _describe_server(report, url)}")
        time.sleep(1)


def _describe_server(report: dict[str, Any], url: str) -> str:
    lines = [f"Triton {report['triton_version']} at {url} is {'ready' if report['ready'] else 'not ready'}"]
    for name, pipeline in report["pipelines"].items():
        rows = _describe_pipeline(pipeline) | _describe_load(pipeline["load"])
        lines += ["", name, *(f"  {label:<12}{text}" for label, text in rows.items() if text)]
    return "\n".join(lines)


def _describe_pipeline(pipeline: dict[str, Any]) -> dict[str, str]:
    defaults = pipeline["defaults"]
    native, largest = ("{}x{}".format(*pipeline[key]) for key in ("native_size", "max_size"))
    scheduler = pipeline["default_scheduler_class"] if defaults["scheduler"] == "default" else defaults["scheduler"]
    runs_on, engine, tile = pipeline["runs_on"], pipeline["engine"], pipeline["vae_tile"]
    fallback = "" if runs_on == pipeline["target"] else f", not on {pipeline['target']} (--allow-cpu)"
    # Under stock Triton the description is the repository's own, and format 1 had neither of these.
    engines, fallbacks = pipeline.get("engines", {}), pipeline.get("fallbacks", {})
    others = [f", the {graph} with {own}" for graph, own in engines.items() if own != engine]
    return {
        "model": f"{pipeline['source']} ({pipeline['target']}, {pipeline['precision']})",
        "family": f"{pipeline['family']}, with {'a' if pipeline['safety_checker'] else 'no'} safety checker",
        "adapters": ", ".join(pipeline["adapters"]),
        "vae": ", ".join(filter(None, [pipeline["vae"], tile and f"in tiles of {tile} px"])),
        "runs": f"with {engine} on {runs_on}{fallback}" + "".join(others),
        "fallback": "; ".join(f"PyTorch runs the {graph}: {why}" for graph, why in fallbacks.items()),
        "defaults": f"{native}, {defaults['steps']} steps, guidance {defaults['guidance_scale']:g}, "
        f"strength {defaults['strength']:g} ({defaults['strength_with_mask']:g} with a mask), {scheduler}",
        "shortcuts": ", ".join(f"{key} {defaults[key]:g}" for key in _SHORTCUTS if defaults[key] != 1),
        "limits": f"the area of {largest}, {pipeline['max_batch']} pictures a UNet call",
    }


def _describe_load(load: dict[str, Any]) -> dict[str, str]:
    cpu = load["cpu"]
    timings = ", ".join(f"{stage} {seconds:.3g} s" for stage, seconds in load["timings"].items())
    return {
        "closed": load["closed"],
        "requests": ", ".join(f"{count} {outcome}" for outcome, count in load["requests"].items()),
        "restarts": str(load["restarts"] or ""),
        "queue": f"{load['queued']} request{'s' * (load['queued'] != 1)}, {load['backlog_seconds']:.1f} s of work; "
        f"--max-wait is {load['max_wait']:g} s",
        "a picture": timings,
        f"last {load['window_seconds']:.0f} s": f"{load['pictures_a_minute']:.0f} pictures and "
        f"{load['refusals_a_minute']:.0f} refusals a minute, {load['rows_a_call']:.1f} rows a UNet call",
        "device": ", ".join(f"{graph} {share:.0%}" for graph, share in load["busy"].items()),
        "cpu": f"server {cpu['server']:.0%}, other programs {cpu['others']:.0%}, idle {cpu['idle']:.0%}",
        "bottleneck": f"{load['bottleneck']}: {load['advice']}",
    }
