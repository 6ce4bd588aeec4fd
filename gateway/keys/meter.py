"""Counts what each key uses, and holds keys to their daily limits."""

import math
import threading
import time
from collections import defaultdict

from ..errors import DO_NOT_RETRY, ApiError
from ..store.keys import ApiKey
from ..store.usage import Account, Amount, UsageTable, today

_DAY_SECONDS = 24 * 3600


class UsageMeter:
    """Threads may share it. What it counts stays in memory until `sync`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unsaved: dict[Account, Amount] = defaultdict(Amount)
        # By day and key's name: what the store had at the last `sync`, and what has been counted here since.
        self._seconds: dict[tuple[str, str], float] = defaultdict(float)

    def add(self, key: ApiKey, pipeline: str, amount: Amount) -> None:
        account = Account(today().isoformat(), key.name, pipeline)
        with self._lock:
            self._unsaved[account] = self._unsaved[account].plus(amount)
            self._seconds[account.day, key.name] += amount.device_seconds

    def has_quota(self, key: ApiKey) -> bool:
        return key.daily_seconds is None or self._seconds.get((today().isoformat(), key.name), 0) < key.daily_seconds

    def require_quota(self, key: ApiKey) -> None:
        if not self.has_quota(key):
            message = f"This key has used its {key.daily_seconds:g} device-seconds for today; it has more at 00:00 UTC"
            retry_after = math.ceil(_DAY_SECONDS - time.time() % _DAY_SECONDS)
            raise ApiError(
                429, "insufficient_quota", message, headers={"Retry-After": str(retry_after), **DO_NOT_RETRY}
            )

    def sync(self, table: UsageTable) -> None:
        """Saves what has been counted, and reads what all the gateways have. If it fails, nothing is forgotten."""
        with self._lock:
            saving = dict(self._unsaved)
        if saving:
            table.add(saving)
            self._forget(saving)
        day = today()
        seconds = defaultdict(
            float, {(day.isoformat(), name): each for name, each in table.seconds_by_key(day).items()}
        )
        with self._lock:
            for account, amount in self._unsaved.items():
                seconds[account.day, account.key_name] += amount.device_seconds
            self._seconds = seconds

    def _forget(self, saved: dict[Account, Amount]) -> None:
        with self._lock:
            for account, amount in saved.items():
                if self._unsaved[account] == amount:
                    del self._unsaved[account]
                else:
                    self._unsaved[account] = self._unsaved[account].plus(
                        Amount(-amount.pictures, -amount.device_seconds)
                    )
