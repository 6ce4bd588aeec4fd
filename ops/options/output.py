"""Helps the commands that save files where `-o` says."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from ...client.files.output_files import OutputPathError


@contextmanager
def bad_output_is_usage_error() -> Iterator[None]:
    """Decorates a command, so that an unusable output path counts as a wrong call, with exit status 2."""
    try:
        yield
    except OutputPathError as error:
        raise click.UsageError(str(error)) from error
