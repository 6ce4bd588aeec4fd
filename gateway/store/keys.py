"""The API keys. Only a hash of each secret is stored."""

import base64
import hashlib
import secrets
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from sqlalchemy import insert, select, update

from ...client.caller import DEFAULT_KEY
from ...client.errors import InvalidRequestError
from .database import Database
from .errors import AlreadyExistsError
from .schema import keys

# How often a gateway reads the keys.
REFRESH_SECONDS = 0.25


@dataclass(frozen=True)
class ApiKey:
    """A caller, and what it may do. For each limit, None means that there is none."""

    id: str
    name: str
    secret_hash: str = field(default="", repr=False)
    weight: float = 1
    # The most urgent priority that it may ask for.
    max_priority: int = 1
    # Of the device, in each UTC day.
    daily_seconds: float | None = None
    pipelines: list[str] | None = None
    loras: list[str] | None = None
    webhook_url: str | None = field(default=None, repr=False)
    webhook_secret: str | None = field(default=None, repr=False)
    created_at: float = 0
    revoked_at: float | None = None


# It is in no store, and has no limits.
DEFAULT_API_KEY = ApiKey(id=DEFAULT_KEY, name=DEFAULT_KEY)


def new_secret() -> str:
    return f"sk-{secrets.token_hex(32)}"


def new_webhook_secret() -> str:
    """In the form that Standard Webhooks' libraries take."""
    return f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"


def hash_secret(secret: str) -> str:
    """A secret is 256 random bits, so a slow hash would add nothing but time to each request."""
    return hashlib.sha256(secret.encode()).hexdigest()


class KeyTable:
    """No two keys that are in use have the same name."""

    def __init__(self, database: Database, marker: Path | None) -> None:
        """`marker` is a file to make along with the first key."""
        self._database, self._marker = database, marker

    def all(self) -> list[ApiKey]:
        """With those that were revoked."""
        with self._database.reading() as connection:
            rows = connection.execute(select(keys).order_by(keys.c.name, keys.c.created_at)).mappings()
            return [ApiKey(**row) for row in rows]

    def add(self, name: str, secret: str, **settings: Any) -> ApiKey:
        """The settings are ApiKey's fields."""
        if name == DEFAULT_KEY:
            raise InvalidRequestError(f"The name {name} stands for SDTRITON_API_KEY; choose another")
        key = ApiKey(secrets.token_hex(8), name, hash_secret(secret), created_at=time.time(), **settings)
        if self._marker:
            self._marker.touch()
        try:
            with self._database.writing() as connection:
                connection.execute(insert(keys).values(asdict(key)))
        except AlreadyExistsError:
            message = f"There is a key named {name} already; `ops keys update {name} --new-secret` replaces its secret"
            raise AlreadyExistsError(message) from None
        return key

    def change(self, name: str, **settings: Any) -> ApiKey:
        """Changes the key in use that has this name, and returns it."""
        with self._database.writing() as connection:
            change = update(keys).where(keys.c.name == name, keys.c.revoked_at.is_(None)).values(settings)
            row = connection.execute(change.returning(keys)).mappings().first()
        if row is None:
            raise InvalidRequestError(f"No key in use is named {name}; `ops keys list` shows them")
        return ApiKey(**row)
