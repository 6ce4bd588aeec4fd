"""The gateway's flags, which `ops gateway` and `ops serve` share."""

import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...client.address import is_loopback
from ...supervisor.ports import listen
from . import KEY_VARIABLE, PORT, parse_amount, read_key
from .inputs import Command, add_options
from .store import database_options, has_store, locate_store

if TYPE_CHECKING:
    from ...gateway.factory import GatewayState

_OPTIONS = (
    click.option(
        "--host",
        metavar="HOST",
        default="127.0.0.1",
        show_default=True,
        help=f"Where the gateway listens. Beyond loopback it needs `ops keys add`, {KEY_VARIABLE}, or --no-auth.",
    ),
    click.option("--api-port", type=PORT, metavar="PORT", default=8080, show_default=True, help="0 picks a free one."),
    click.option("--no-auth", is_flag=True, help="Listen beyond loopback even with no key. A key that is set holds."),
    click.option(
        "--allow-host", metavar="NAME", multiple=True, help="A public name to answer to without a key. Repeatable."
    ),
    database_options,
    click.option(
        "--storage",
        metavar="URL",
        envvar="SDTRITON_STORAGE",
        show_envvar=True,
        help="An S3 bucket, for several gateways: s3://BUCKET or s3://BUCKET/PREFIX.",
    ),
    click.option(
        "--keep-jobs",
        type=parse_amount,
        metavar="HOURS",
        default=168,
        show_default=True,
        help="How long a stored job may wait, and how long it is kept once it has ended.",
    ),
    click.option(
        "--store-size",
        type=parse_amount,
        metavar="GB",
        default=20,
        show_default=True,
        help="The most that stored jobs may take, with their photos and pictures.",
    ),
    click.option(
        "--log-format",
        type=click.Choice(["auto", "text", "json"]),
        default="auto",
        show_default=True,
        help="`auto` is text on a terminal, and JSON otherwise.",
    ),
    click.option("--log-prompts", is_flag=True, help="Log prompts, and the error messages that may quote them."),
    click.option("--verbose", is_flag=True, help="Also log health checks and polling, and all of Triton's own log."),
)


def gateway_options(command: Command) -> Command:
    """Adds the gateway's flags to a command, which hands their values to `GatewayFlags.take`."""
    return add_options(command, _OPTIONS)


@dataclass(frozen=True)
class GatewayFlags:
    """The values of the options above."""

    host: str
    api_port: int
    no_auth: bool
    allow_host: tuple[str, ...]
    state: Path | None
    database: str | None
    storage: str | None
    keep_jobs: float
    store_size: float
    log_format: str
    log_prompts: bool
    verbose: bool

    @classmethod
    def take(cls, values: dict[str, Any]) -> "GatewayFlags":
        """Removes them from a command's values."""
        return cls(**{field.name: values.pop(field.name) for field in fields(cls)})

    def logging(self) -> AbstractContextManager[None]:
        from ...gateway.log.output import logging_to_stderr

        return logging_to_stderr(self.log_format, self.log_prompts, self.verbose)

    @contextmanager
    def open_state(self, repository: Path) -> Iterator["GatewayState"]:
        from ...gateway.factory import open_state
        from ...gateway.log.output import log_message
        from ...gateway.store.jobs import JobLimits
        from ...gateway.store.store import Store

        default_secret = read_key()
        location = locate_store(repository, self.state, self.database, self.storage, log_message)
        store = Store(location, JobLimits(3600 * self.keep_jobs, 2**30 * self.store_size))
        with open_state(store, default_secret) as state:
            self._require_protection(state.keys.are_required)
            yield state

    def listen(self, repository: Path) -> socket.socket:
        """Listens on the gateway's port. Call it before `open_state`, so that a start which fails makes no store."""
        self._require_protection(bool(read_key() or self.database or has_store(repository, self.state)))
        return listen(self.host, self.api_port, "--host", "--api-port")

    def _require_protection(self, has_keys: bool) -> None:
        if not (has_keys or self.no_auth or is_loopback(self.host)):
            raise click.UsageError(
                f"Others can reach --host {self.host}, so run `ops keys add`, "
                f"set {KEY_VARIABLE} to a key, or pass --no-auth."
            )


def describe_gateway(url: str, state: "GatewayState") -> str:
    """Returns the lines of the "Ready." message that give the gateway's addresses."""
    key_note = ", with your key" if state.keys.are_required else ""
    return f"  Page     {url}\n  OpenAI   {url}/v1{key_note}\n  Store    {state.store.database.name}"
