"""The webhooks that are yet to be delivered."""

import json
import secrets
import time
from datetime import datetime, timezone
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, insert, select, update

from .database import Database
from .schema import deliveries, keys


class Delivery(NamedTuple):
    # It stays the same from one attempt to the next, so that a receiver can tell a repeat.
    id: str
    owner: str
    payload: str
    # With the one that is being made.
    attempts: int


class DeliveryTable:
    """A delivery is added in the transaction that ends its job, so a crash loses none."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, connection: Connection, owner: str, event_type: str, data: dict[str, Any]) -> None:
        """Does nothing unless the key is in use and has a webhook."""
        if not connection.scalar(select(keys.c.webhook_url).where(keys.c.id == owner, keys.c.revoked_at.is_(None))):
            return
        payload = json.dumps({"type": event_type, "timestamp": datetime.now(timezone.utc).isoformat(), "data": data})
        row = {"id": f"msg_{secrets.token_hex(16)}", "owner": owner, "payload": payload, "attempts": 0}
        connection.execute(insert(deliveries).values(**row, due_at=time.time()))

    def owners_with_due(self) -> list[str]:
        with self._database.reading() as connection:
            return list(
                connection.scalars(select(deliveries.c.owner).where(deliveries.c.due_at <= time.time()).distinct())
            )

    def claim(self, owner: str, seconds: float) -> Delivery | None:
        """Takes the owner's next one. It is due again after `seconds`, in case this gateway dies."""
        now = time.time()
        due = select(deliveries.c.id).where(deliveries.c.owner == owner, deliveries.c.due_at <= now)
        first = due.order_by(deliveries.c.due_at).limit(1).with_for_update(skip_locked=True).scalar_subquery()
        claim = update(deliveries).where(deliveries.c.id == first)
        claim = claim.values(due_at=now + seconds, attempts=deliveries.c.attempts + 1)
        with self._database.writing() as connection:
            row = connection.execute(claim.returning(*(deliveries.c[name] for name in Delivery._fields))).first()
        return Delivery(*row) if row else None

    def postpone(self, delivery: Delivery, seconds: float) -> None:
        with self._database.writing() as connection:
            connection.execute(
                update(deliveries).where(deliveries.c.id == delivery.id).values(due_at=time.time() + seconds)
            )

    def remove(self, delivery: Delivery) -> None:
        with self._database.writing() as connection:
            connection.execute(delete(deliveries).where(deliveries.c.id == delivery.id))
