"""Gathers the commands into `ops`, and turns their errors into messages and exit statuses."""

import io
import os
import signal
import sys
from typing import NoReturn

import click

from ..client.errors import InvalidRequestError, SdtritonError
from .bench import bench
from .build import build
from .demo import demo
from .deploy import deploy
from .doctor import doctor
from .export import export
from .gateway import gateway
from .keys import keys
from .lora import lora
from .query import query
from .serve import serve
from .status import status
from .tune import tune
from .usage import usage


@click.group(
    commands=[bench, build, demo, deploy, doctor, export, gateway, keys, lora, query, serve, status, tune, usage],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="sdtriton")
def ops() -> None:
    """Stable Diffusion on NVIDIA Triton Inference Server. Start with `ops demo`."""


def main() -> None:
    """Runs `ops`. The exit status is 2 for a wrong call, and 1 for any other failure."""
    # SIGTERM now raises KeyboardInterrupt as Ctrl-C does, so that `finally` blocks get to clean up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The output's encoding may lack some of a prompt's letters, as that of a pipe on Windows does.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(ops.main(prog_name="ops", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "ops"
        _fail(f"{error.format_message()}\nSee `{command} --help`.", 2)
    except click.Abort:
        _fail("Interrupted", 1)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except (SdtritonError, OSError) as error:
        if os.environ.get("SDTRITON_DEBUG"):
            raise
        _fail(str(error), 2 if isinstance(error, InvalidRequestError) else 1)


def _fail(message: str, exit_status: int) -> NoReturn:
    click.echo(f"Error: {message}", err=True)
    sys.exit(exit_status)
