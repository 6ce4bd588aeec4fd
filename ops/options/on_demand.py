"""The flags of `ops export` that `ops serve --model` also takes, and how it runs the export that they ask for."""

import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import click

from ...client.errors import SdtritonError
from ..export import export
from . import print_progress

# A first start may need these. For the other flags there is `ops export`.
_PASSED_ON = ("name", "target", "engine", "precision", "max_size", "gpu_memory")
EXPORT_OPTIONS = [option for option in export.params if option.name in _PASSED_ON]


def typed_flags(context: click.Context, values: dict[str, Any]) -> dict[str, str]:
    """Returns the export flags that the user typed, as text. A default is left out: it is no reason to export again."""
    flags = {}
    for option in EXPORT_OPTIONS:
        name = str(option.name)
        if context.get_parameter_source(name) != click.core.ParameterSource.DEFAULT:
            flags[option.opts[0]] = _as_typed(values[name])
    return flags


def ensure_exported(model: str, repository: Path, flags: dict[str, str]) -> str:
    """Exports and builds whatever the repository lacks to serve `model`, and returns the pipeline's name."""
    from ...export.on_demand import OnDemandExporter
    from ...supervisor.placement import place_on_target

    return OnDemandExporter(repository, _run_ops, place_on_target, print_progress).ensure_exported(model, flags)


def _as_typed(value: object) -> str:
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return str(value)


def _run_ops(arguments: list[str]) -> None:
    """Runs an `ops` command in a child process.

    The server's process lives on, and would otherwise keep gigabytes of host memory and a CUDA context.
    """
    command = [sys.executable, "-P", "-m", "sdtriton.ops", *arguments]
    # Its standard output is only advice to run `ops serve`. In a session of its own it gets Ctrl-C once, from us.
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            status = process.wait()
        except KeyboardInterrupt:
            process.terminate()
            status = process.wait() or 1
    if status < 0:
        raise SdtritonError(f"The {arguments[0]} was ended by {signal.Signals(-status).name}; check for memory (dmesg)")
    if status:
        # The child has already printed its error.
        raise click.exceptions.Exit(status)
