"""The options that name the user's prompts and photos."""

from pathlib import Path

import click

from ...client.files.prompts.text import parse_encoding
from .inputs import EXISTING_FILE, EXISTING_FOLDER, Command

encoding_option = click.option(
    "--encoding",
    type=parse_encoding,
    metavar="NAME",
    help="The encoding of --prompts, such as cp1252 or gbk, if it has no byte-order mark and is not UTF-8.",
)


def workload_options(command: Command) -> Command:
    """Adds PROMPT, --prompts, --encoding and --photos, which describe the traffic for `ops bench` and `ops tune`."""
    command = click.option("--photos", type=EXISTING_FOLDER, help="A folder of photos, for image-to-image.")(command)
    command = encoding_option(command)
    command = click.option("--prompts", type=EXISTING_FILE, help="A file of prompts, as for `ops query`.")(command)
    return click.argument("prompt", required=False)(command)


def reject_two_prompt_sources(prompt: str | None, prompt_file: Path | None) -> None:
    if prompt is not None and prompt_file:
        raise click.UsageError("Give either a PROMPT or --prompts FILE.")
