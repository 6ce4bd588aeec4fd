"""`ops keys`: adds, changes, lists and revokes the API keys. Running gateways follow within a second."""

import json
import time
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click

from ..client import loras
from .options import json_option, parse_amount, parse_name, print_progress, repository_option
from .options.inputs import Command, add_options
from .options.store import database_options, open_records
from .tables import print_table

if TYPE_CHECKING:
    from ..gateway.store.keys import ApiKey

# These take a limit away.
_ALL, _NONE = "all", "none"
_WEIGHT_RANGE = (0.1, 1000)


def _parse_list(parse_entry: Callable[[str], str]) -> Callable[[str], list[str] | str]:
    def names(text: str) -> list[str] | str:
        if text.strip() == _ALL:
            return _ALL
        if text.strip() == _NONE:
            return []
        return [parse_entry(entry.strip()) for entry in text.split(",") if entry.strip()]

    return names


def _parse_lora_name(text: str) -> str:
    if not loras.NAME_PATTERN.fullmatch(text):
        raise ValueError(f"{text!r} is not a LoRA's name, which is {loras.NAME_RULE}")
    return text


def _parse_weight(text: str) -> float:
    if not _WEIGHT_RANGE[0] <= parse_amount(text) <= _WEIGHT_RANGE[1]:
        raise ValueError(f"it must be from {_WEIGHT_RANGE[0]} to {_WEIGHT_RANGE[1]}")
    return parse_amount(text)


def _parse_quota(text: str) -> float | str:
    return _ALL if text == _ALL else parse_amount(text)


def _parse_webhook(text: str) -> str:
    parts = urlsplit(text)
    is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and text.isprintable()
    if text != _NONE and not is_url:
        raise ValueError("write https://HOST/PATH, or `none`")
    return text


_SETTINGS = (
    click.option(
        "--pipelines",
        type=_parse_list(parse_name),
        metavar="A,B",
        help="The pipelines that it may use and see. By default `all`.",
    ),
    click.option(
        "--loras",
        type=_parse_list(_parse_lora_name),
        metavar="A,B",
        help="The LoRAs that it may name, or `none`. By default `all`.",
    ),
    click.option(
        "--max-priority",
        type=click.IntRange(1, 9),
        metavar="N",
        help="The most urgent priority that it may ask for. By default 1.",
    ),
    click.option(
        "--daily-seconds",
        type=_parse_quota,
        metavar="SECONDS",
        help="The device-seconds that it may use in a UTC day. By default `all`.",
    ),
    click.option("--weight", type=_parse_weight, metavar="W", help="Its share under overload. By default 1."),
    click.option(
        "--webhook",
        "webhook_url",
        type=_parse_webhook,
        metavar="URL",
        help="Where to post when one of its stored jobs ends. By default `none`.",
    ),
)


def _settings_options(command: Command) -> Command:
    return add_options(command, _SETTINGS)


@click.group()
def keys() -> None:
    """Give each caller an API key of its own."""


@keys.command()
@click.argument("name", type=parse_name)
@_settings_options
@repository_option
@database_options
@json_option
def add(name: str, repository: Path, state: Path | None, database: str | None, as_json: bool, **flags: Any) -> None:
    """Add a key, and print its secret, this once. From the first key on, every caller needs one."""
    with open_records(repository, state, database, may_create=True) as store:
        from ..gateway.store.keys import new_secret

        secret, settings = new_secret(), _read_settings(flags)
        key = store.keys.add(name, secret, **settings)
    print_progress(f"Added the key {name} to {store.database.name}")
    _print_key(key, {"key": secret, "webhook_secret": key.webhook_secret}, as_json)


@keys.command()
@click.argument("name", type=parse_name)
@_settings_options
@click.option("--new-secret", is_flag=True, help="Replace its secret. Its jobs and its usage stay.")
@repository_option
@database_options
@json_option
def update(
    name: str, new_secret: bool, repository: Path, state: Path | None, database: str | None, as_json: bool, **flags: Any
) -> None:
    """Change a key's limits, webhook or secret."""
    if not new_secret and all(value is None for value in flags.values()):
        raise click.UsageError("Say what to change, such as --weight 2 or --new-secret.")
    with open_records(repository, state, database) as store:
        from ..gateway.store import keys as stored_keys

        secret, settings = None, _read_settings(flags)
        if new_secret:
            secret = stored_keys.new_secret()
            settings["secret_hash"] = stored_keys.hash_secret(secret)
        key = store.keys.change(name, **settings)
    print_progress(f"Changed the key {name}")
    _print_key(key, {"key": secret, "webhook_secret": settings.get("webhook_secret")}, as_json)


@keys.command()
@click.argument("name", type=parse_name)
@repository_option
@database_options
def revoke(name: str, repository: Path, state: Path | None, database: str | None) -> None:
    """Revoke a key for good, and cancel its stored jobs. The server goes on asking for keys, even after the last."""
    with open_records(repository, state, database) as store:
        key = store.keys.change(name, revoked_at=time.time())
        _wait_for_gateways()
        cancelled = store.jobs.cancel_all(key.id)
    click.echo(f"Revoked the key {name}" + (f", and cancelled {cancelled} of its jobs" if cancelled else ""))


@keys.command("list")
@repository_option
@database_options
@json_option
def list_keys(repository: Path, state: Path | None, database: str | None, as_json: bool) -> None:
    """List the keys and their limits. Their secrets are not stored."""
    with open_records(repository, state, database) as store:
        rows = [_describe(key) for key in store.keys.all()]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    elif rows:
        print_table([{name: _as_cell(name, value) for name, value in row.items()} for row in rows])
    else:
        click.echo("There are no keys; `ops keys add NAME` adds one.")


def _read_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of ApiKey that the flags set. A new webhook address gets a new secret."""
    from ..gateway.store.keys import new_webhook_secret

    settings = {name: None if value in (_ALL, _NONE) else value for name, value in flags.items() if value is not None}
    if "webhook_url" in settings:
        settings["webhook_secret"] = settings["webhook_url"] and new_webhook_secret()
    return settings


def _wait_for_gateways() -> None:
    """So that a change holds by the time that the command returns."""
    from ..gateway.store.keys import REFRESH_SECONDS

    time.sleep(3 * REFRESH_SECONDS)


def _print_key(key: "ApiKey", secrets: dict[str, str | None], as_json: bool) -> None:
    shown = {name: secret for name, secret in secrets.items() if secret}
    if as_json:
        click.echo(json.dumps({**_describe(key), **shown}, indent=2))
    elif shown:
        print_progress("Copy this now, since it is not shown again:")
        for name, secret in shown.items():
            click.echo(f"{name}: {secret}")
    _wait_for_gateways()


def _describe(key: "ApiKey") -> dict[str, Any]:
    """What `--json` prints. Users' programs read these keys, so none may change."""
    return {
        "name": key.name,
        "pipelines": key.pipelines,
        "loras": key.loras,
        "max_priority": key.max_priority,
        "daily_seconds": key.daily_seconds,
        "weight": key.weight,
        "webhook": key.webhook_url,
        "created_at": int(key.created_at),
        "revoked_at": key.revoked_at and int(key.revoked_at),
    }


def _as_cell(name: str, value: Any) -> str:
    if value is None:
        return _ALL if name in ("pipelines", "loras", "daily_seconds") else "-"
    if name.endswith("_at"):
        return datetime.fromtimestamp(value, timezone.utc).date().isoformat()
    if isinstance(value, list):
        return ",".join(value) or _NONE
    if name == "webhook":
        # The rest of an address may be a secret.
        return str(urlsplit(value).hostname)
    return str(value).removesuffix(".0")
