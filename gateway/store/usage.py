"""How many pictures each key has had, and how much of the device's time, by day and pipeline."""

from collections.abc import Mapping
from datetime import date, datetime, timezone
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from .database import Database
from .schema import usage


class Account(NamedTuple):
    """What an amount is counted under."""

    day: str
    key_name: str
    pipeline: str


class Amount(NamedTuple):
    pictures: int = 0
    device_seconds: float = 0

    def plus(self, other: "Amount") -> "Amount":
        return Amount(self.pictures + other.pictures, self.device_seconds + other.device_seconds)


def today() -> date:
    return datetime.now(timezone.utc).date()


class UsageTable:
    """Its rows are never deleted."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, amounts: Mapping[Account, Amount]) -> None:
        with self._database.writing() as connection:
            # In one order, so that two gateways never wait for each other's rows.
            for account in sorted(amounts):
                self.add_within(connection, account, amounts[account])

    def add_within(self, connection: Connection, account: Account, amount: Amount) -> None:
        self._database.add_to_row(connection, usage, account._asdict(), amount._asdict())

    def between(self, first: date, last: date) -> dict[Account, Amount]:
        query = select(usage).where(usage.c.day.between(first.isoformat(), last.isoformat()))
        with self._database.reading() as connection:
            rows = connection.execute(query.order_by(*usage.primary_key))
            return {Account(*row[:3]): Amount(*row[3:]) for row in rows}

    def seconds_by_key(self, day: date) -> dict[str, float]:
        query = select(usage.c.key_name, func.sum(usage.c.device_seconds)).where(usage.c.day == day.isoformat())
        with self._database.reading() as connection:
            return dict(connection.execute(query.group_by(usage.c.key_name)).all())
