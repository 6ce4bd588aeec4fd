"""Delivers webhooks, signed as the Standard Webhooks specification says."""

import asyncio
import logging
import random
from collections import Counter
from datetime import datetime, timezone

import aiohttp
import anyio
from standardwebhooks import Webhook

from ..keys.cache import KeyCache
from ..log.outages import OutageLog
from ..store.deliveries import Delivery
from ..store.keys import ApiKey
from ..store.store import Store

# The seconds before each retry: three days in all.
RETRY_SECONDS = (5, 15, 60, 300, 1800, *(3600 * hours for hours in (2, 5, 10, 14, 20, 24)))
_TIMEOUT_SECONDS = 15
# For each key, so that one slow receiver holds up no other.
_MAX_IN_FLIGHT = 4
_POLL_SECONDS = 0.5
# A receiver answers with this to say that it wants no more attempts.
_GONE = 410

_log = logging.getLogger("sdtriton")


class WebhookSender:
    """Each webhook is delivered at least once, by whichever gateway claims it."""

    def __init__(self, store: Store, keys: KeyCache) -> None:
        self._store, self._keys = store, keys
        self._outages = OutageLog("Sending webhooks")
        # By the key's id.
        self._in_flight: Counter[str] = Counter()

    async def keep_sending(self) -> None:
        timeout = aiohttp.ClientTimeout(_TIMEOUT_SECONDS)
        connector, no_cookies = aiohttp.TCPConnector(limit=0), aiohttp.DummyCookieJar()
        async with (
            aiohttp.ClientSession(timeout=timeout, connector=connector, cookie_jar=no_cookies) as session,
            anyio.create_task_group() as senders,
        ):
            while True:
                with self._outages.attempt():
                    for owner in await self._store.run(self._store.deliveries.owners_with_due):
                        if self._in_flight[owner] < _MAX_IN_FLIGHT:
                            self._in_flight[owner] += 1
                            senders.start_soon(self._send_all_due, session, owner)
                await asyncio.sleep(_POLL_SECONDS)

    async def _send_all_due(self, session: aiohttp.ClientSession, owner: str) -> None:
        with self._outages.attempt():
            while delivery := await self._store.run(self._store.deliveries.claim, owner, 2 * _TIMEOUT_SECONDS):
                await self._deliver(session, delivery)
        self._in_flight[owner] -= 1

    async def _deliver(self, session: aiohttp.ClientSession, delivery: Delivery) -> None:
        deliveries, key = self._store.deliveries, self._keys.with_id(delivery.owner)
        if not (key and key.webhook_url):
            return await self._store.run(deliveries.remove, delivery)
        fields: dict[str, object] = {"key": key.name, "webhook_id": delivery.id, "attempt": delivery.attempts}
        status = 0
        try:
            fields["status"] = status = await _post(session, key, delivery)
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            # Its message has the address, which may hold a secret.
            fields["reason"] = type(error).__name__
        if 200 <= status < 300:
            outcome = "done"
            await self._store.run(deliveries.remove, delivery)
        elif status == _GONE or delivery.attempts > len(RETRY_SECONDS):
            outcome = "failed"
            await self._store.run(deliveries.remove, delivery)
        else:
            outcome = "retrying"
            seconds = RETRY_SECONDS[delivery.attempts - 1] * random.uniform(1, 1.1)
            await self._store.run(deliveries.postpone, delivery, seconds)
        level = logging.INFO if outcome == "done" else logging.WARNING
        _log.log(level, "webhook", extra={"fields": {**fields, "outcome": outcome}})


async def _post(session: aiohttp.ClientSession, key: ApiKey, delivery: Delivery) -> int:
    """Returns the receiver's status. A redirect is not followed, since only the operator chooses where this goes."""
    assert key.webhook_url and key.webhook_secret
    now = datetime.now(timezone.utc)
    headers = {
        "content-type": "application/json",
        "webhook-id": delivery.id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(key.webhook_secret).sign(delivery.id, now, delivery.payload),
    }
    body = delivery.payload.encode()
    async with session.post(key.webhook_url, data=body, headers=headers, allow_redirects=False) as response:
        return response.status
