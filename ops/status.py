import json
from typing import Any

import click

from ..client import Client, UnavailableError
from .options import json_option, url_option


@click.command()
@url_option
@json_option
def status(url: str, as_json: bool) -> None:
    """Show whether a server is ready, and each pipeline's defaults and limits."""
    with Client(url, timeout=10) as client:
        report = client.status()
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        click.echo(f"Triton {report['triton_version']} at {url} is {'ready' if report['ready'] else 'not ready'}")
        for name, pipeline in report["pipelines"].items():
            click.echo(_describe(name, pipeline))
    if not report["ready"]:
        raise UnavailableError("The server is not ready; see its log")


def _describe(name: str, pipeline: dict[str, Any]) -> str:
    defaults = pipeline["defaults"]
    native, largest = ("{}x{}".format(*pipeline[key]) for key in ("native_size", "max_size"))
    scheduler = pipeline["default_scheduler_class"] if defaults["scheduler"] == "default" else defaults["scheduler"]
    runs_on, engine = pipeline["runs_on"], pipeline["engine"]
    fallback = "" if runs_on == pipeline["target"] else f", not on {pipeline['target']} (--allow-cpu)"
    return (
        f"\n{name}\n"
        f"  model     {pipeline['source']} ({pipeline['target']}, {pipeline['precision']})\n"
        f"  runs      with {engine} on {runs_on}{fallback}\n"
        f"  defaults  {native}, {defaults['steps']} steps, guidance {defaults['guidance_scale']:g}, "
        f"strength {defaults['strength']:g} ({defaults['strength_with_mask']:g} with a mask), {scheduler}\n"
        f"  limits    the area of {largest}, {pipeline['max_batch']} pictures a UNet call"
    )
