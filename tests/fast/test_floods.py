import time

import pytest

from sdtriton.client.errors import Reason, UnavailableError, retry_later_error
from sdtriton.gateway.replicas.floods import FloodGuard
from sdtriton.gateway.store.keys import DEFAULT_API_KEY, ApiKey


def test_only_a_flooding_keys_own_requests_are_rejected_and_only_for_a_moment(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    guard, flooder, steady = FloodGuard(), ApiKey("1", "flooder"), ApiKey("2", "steady")
    for tick in range(100):
        now[0] += 0.05
        for key in (flooder, DEFAULT_API_KEY, *[steady][: tick % 4 == 3]):
            guard.record(key, retry_later_error("too busy", Reason.OVERLOADED, 3))
    guard.check(steady)
    guard.check(DEFAULT_API_KEY)
    with pytest.raises(UnavailableError) as raised:
        guard.check(flooder)
    assert (raised.value.reason, raised.value.retry_after) == (Reason.OVERLOADED, 3)
    now[0] += 0.3
    guard.check(flooder)
