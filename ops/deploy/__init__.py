"""The `ops deploy` group of commands. This folder also holds the Helm chart and the monitoring files."""

import click

from .changes import reload, remove, rollback, unload
from .compose import compose
from .kubernetes import kubernetes


@click.group(commands=[compose, kubernetes, reload, remove, rollback, unload])
def deploy() -> None:
    """Run a repository in containers, or change which pipelines and versions are served."""
