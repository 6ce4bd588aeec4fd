"""`ops build`: finishes, on the GPU's machine, what `ops export --defer-build` began."""

import shlex
from pathlib import Path

import click

from ..deployment.requirements import require_server_extra
from ..export.orchestration import build_pipelines
from .options import find_pipelines, parse_name, print_progress, repository_option


@click.command()
@repository_option
@click.option("--name", type=parse_name, metavar="NAME", help="One pipeline. By default, all of them.")
@click.option("--retry", is_flag=True, help="Try again the graphs that PyTorch runs because their build failed here.")
def build(repository: Path, name: str | None, retry: bool) -> None:
    """Build a repository's engines for this machine's GPU."""
    require_server_extra()
    build_pipelines(repository, find_pipelines(repository, name), print_progress, retry)
    click.echo(f"Serve it with: ops serve --repository {shlex.quote(str(repository))}")
