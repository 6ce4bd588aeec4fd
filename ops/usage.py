"""`ops usage`: what each key has used."""

import json
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import click

from .options import json_option, repository_option
from .options.store import database_options, open_records
from .tables import print_table

_DAY = click.DateTime(["%Y-%m-%d"])
_DEFAULT_DAYS = 30


@click.command()
@click.option(
    "--since", type=_DAY, metavar="YYYY-MM-DD", help=f"The first UTC day. By default, {_DEFAULT_DAYS} days are shown."
)
@click.option("--until", type=_DAY, metavar="YYYY-MM-DD", help="The last UTC day. By default today.")
@click.option("--by", type=click.Choice(["day", "pipeline"]), multiple=True, help="Split each key's row. Repeatable.")
@repository_option
@database_options
@json_option
def usage(
    since: datetime | None,
    until: datetime | None,
    by: tuple[str, ...],
    repository: Path,
    state: Path | None,
    database: str | None,
    as_json: bool,
) -> None:
    """Show the pictures and device-seconds of each key."""
    with open_records(repository, state, database) as store:
        from ..gateway.store.usage import Amount, today

        last = until.date() if until else today()
        first = since.date() if since else last - timedelta(min(_DEFAULT_DAYS, last.toordinal()) - 1)
        if first > last:
            raise click.UsageError(f"--since is after the last day, {last}.")
        totals: dict[tuple[str, ...], Amount] = {}
        for account, amount in store.usage.between(first, last).items():
            group = (account.key_name, *(getattr(account, column) for column in by))
            totals[group] = totals.get(group, Amount()).plus(amount)
    # Users' programs read these keys, so none may change.
    rows: list[dict[str, Any]] = [
        dict(zip(("key", *by), group, strict=True), pictures=pictures, device_seconds=round(seconds, 3))
        for group, (pictures, seconds) in sorted(totals.items())
    ]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    elif rows:
        click.echo(f"From {first} to {last}, in UTC:")
        print_table([{title: str(cell) for title, cell in row.items()} for row in rows])
    else:
        click.echo(f"Nothing was generated from {first} to {last}.")
