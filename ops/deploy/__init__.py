"""The `ops deploy` group of commands. This folder also holds the Helm chart and the monitoring files."""

import click

from .changes import reload, unload
from .compose import compose
from .kubernetes import kubernetes


@click.group(commands=[compose, kubernetes, reload, unload])
def deploy() -> None:
    """Run a repository in containers, or change what a running server serves."""
