"""What is asked of sdtriton alone: holding up at four times its capacity, and letting a short job through."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from .figures import forecast_error, percentile
from .traffic import Answer, Endpoint, Order, run_arrivals, run_callers, send_one

Orders = Callable[[], Iterator[Order]]


def measure_overload(server: Endpoint, orders: Orders, max_wait: float, seconds: float) -> dict[str, float]:
    """The peak is taken before and after, with a queue as deep as is never refused."""

    def peak() -> float:
        return _steady_output(run_callers(server, orders(), 32, seconds / 3), seconds / 15, seconds / 3)

    before = peak()
    answers = run_arrivals(server, orders(), 4 * before, seconds, grace=10 * max_wait)
    after = peak()
    served = [answer for answer in answers if answer.picture]
    refused = [answer for answer in answers if answer.status == 503]
    return {
        "peak": (before + after) / 2,
        "offered": 60 * len(answers) / seconds,
        "output": _steady_output(served, max_wait, seconds),
        "within_max_wait": sum(answer.latency <= max_wait for answer in served) / len(served),
        "refusal_p99": percentile([answer.latency for answer in refused], 99),
        "other_errors": len(answers) - len(served) - len(refused),
        "forecast_error": forecast_error(served),
    }


def measure_overtaking(server: Endpoint, order: Order, rounds: int) -> dict[str, float]:
    short, long = ({**order, "steps": steps, "strength": 1} for steps in (4, 50))
    alone, behind = [], []
    with ThreadPoolExecutor(1) as pool:
        for _ in range(rounds):
            alone.append(send_one(server, short).latency)
            ahead = pool.submit(send_one, server, long)
            time.sleep(alone[-1])
            behind.append(send_one(server, short).latency)
            if ahead.done() or not ahead.result().picture:
                behind[-1] = float("inf")
    return {"alone": median(alone), "behind": median(behind)}


def _steady_output(answers: list[Answer], start: float, end: float) -> float:
    """A minute, between the queue's filling and its draining."""
    return 60 * sum(bool(each.picture) and start < each.sent + each.latency <= end for each in answers) / (end - start)
