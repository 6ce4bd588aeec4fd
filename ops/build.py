import shlex
from pathlib import Path

import click

from ..deployment.requirements import require_server_extra
from ..export.target import target_of
from .export import tell_fallbacks
from .options import find_pipelines, parse_name, repository_option, tell


@click.command()
@repository_option
@click.option("--name", type=parse_name, metavar="NAME", help="One pipeline. By default, all of them.")
@click.option("--retry", is_flag=True, help="Try again the graphs that PyTorch runs because their build failed here.")
def build(repository: Path, name: str | None, retry: bool) -> None:
    """Build a repository's engines for this machine's GPU."""
    require_server_extra()
    chosen = find_pipelines(repository, name)
    for manifest in chosen:
        if target_of(manifest).has_build:
            target_of(manifest).require_builder(manifest.engine, manifest.precision)

    from ..export.quiet import silence_libraries

    silence_libraries()

    from ..export.build import build_pipeline

    for manifest in chosen:
        if target_of(manifest).has_build:
            tell(f"Building {manifest.name}")
            tell_fallbacks(build_pipeline(repository, manifest.name, tell, retry))
        else:
            tell(f"{manifest.name} was exported for the {manifest.target}, and needs no build")
    click.echo(f"Serve it with: ops serve --repository {shlex.quote(str(repository))}")
