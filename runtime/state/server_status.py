"""What `ops serve` does to the queues from outside Triton."""

import time

from .database import SharedState
from .device_queue import MAY_BE_LIVE, SHUTTING_DOWN

RESTARTING = "the server is restarting; retry after 5 s"


def set_closed(ledger: SharedState, reason: str | None, pipeline: str = "") -> None:
    """New requests are refused with this reason: a pipeline's, or with no name, all. None opens it again."""
    ledger.set_fact(f"closed/{pipeline}", reason)


def set_starting(ledger: SharedState, is_starting: bool) -> None:
    """Reported as closed, so that probes and gateways keep away. A request that comes regardless waits."""
    ledger.set_fact("starting", "the server is starting; retry after 5 s" if is_starting else None)


def start_draining(ledger: SharedState) -> None:
    """Closes the server, but to the rest of the requests that a gateway already has."""
    with ledger.writing():
        set_closed(ledger, SHUTTING_DOWN)
        ledger.set_fact("draining_since", time.monotonic())


def stop_all(ledger: SharedState, reason: str) -> None:
    ledger.write("UPDATE tickets SET stopped = ? WHERE stopped IS NULL", reason)


def count_requests(ledger: SharedState, pipeline: str | None = None, generation: str | None = None) -> int:
    """Those accepted and not yet ended. None means any."""
    rest = f"tickets WHERE {MAY_BE_LIVE} AND pipeline = ifnull(?, pipeline) AND generation = ifnull(?, generation)"
    return ledger.read(["count(*)"], rest, time.monotonic(), pipeline, generation)[0][0]
