"""The options that each caller of WebUI's API has set. Its programs choose a model once, and then rely on it."""

import time
from typing import Any

from sqlalchemy import delete, select
from sqlalchemy.dialects import postgresql, sqlite

from .database import Database
from .schema import webui_options as table

# It is for each key, so that no key can make the server forget another's options.
MAX_CALLERS_PER_KEY = 1000


class WebUiOptionsTable:
    """`owner` is a key's id, and `caller` tells apart the programs that share that key."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, owner: str, caller: str) -> dict[str, Any]:
        with self._database.reading() as connection:
            return connection.scalar(select(table.c.options).filter_by(owner=owner, caller=caller)) or {}

    def put(self, owner: str, caller: str, options: dict[str, Any]) -> None:
        """Past the limit, the caller that set its options longest ago loses them."""
        values = {"options": options, "set_at": time.time()}
        newest = select(table.c.caller).filter_by(owner=owner).order_by(table.c.set_at.desc())
        with self._database.writing() as connection:
            insert: Any = sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert
            row = insert(table).values(owner=owner, caller=caller, **values)
            connection.execute(row.on_conflict_do_update(index_elements=["owner", "caller"], set_=values))
            connection.execute(
                delete(table).where(table.c.owner == owner, table.c.caller.in_(newest.offset(MAX_CALLERS_PER_KEY)))
            )
