"""What `ops serve` does to the queues from outside Triton."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from ...client.errors import ServerError
from .device_queue import IS_LIVE
from .ledger import Ledger


def set_closed(ledger: Ledger, reason: str | None, pipeline: str = "") -> None:
    """New requests are refused with this reason: a pipeline's, or with no name, all. None opens it again."""
    ledger.set_fact(f"closed/{pipeline}", reason)


def set_starting(ledger: Ledger, is_starting: bool) -> None:
    """Reported as closed, so that probes and gateways keep away. A request that comes regardless waits."""
    ledger.set_fact("starting", "the server is starting; retry after 5 s" if is_starting else None)


@contextmanager
def hearing_of_load_failure(ledger: Ledger, model: str) -> Iterator[None]:
    """Around a load. Raises ServerError if the model claimed a failure meanwhile."""
    ledger.set_fact(f"loading/{model}", "")
    try:
        yield
        if cause := ledger.fact(f"loading/{model}"):
            raise ServerError(cause.partition("\n")[0][:300])
    finally:
        ledger.set_fact(f"loading/{model}", None)


def claim_load_failure(ledger: Ledger, model: str, cause: str) -> bool:
    """From inside the model. False if nobody is listening, as at Triton's start."""
    if (known := ledger.fact(f"loading/{model}")) == "":
        ledger.set_fact(f"loading/{model}", cause)
    return known is not None


def stop_all(ledger: Ledger, reason: str) -> None:
    ledger.write("UPDATE tickets SET stopped = ? WHERE stopped IS NULL", reason)


def count_requests(ledger: Ledger, pipeline: str | None = None, generation: str | None = None) -> int:
    """Those accepted and not yet ended. None means any."""
    rest = f"tickets WHERE {IS_LIVE} AND pipeline = ifnull(?, pipeline) AND generation = ifnull(?, generation)"
    return ledger.read(["count(*)"], rest, time.monotonic(), pipeline, generation)[0][0]
