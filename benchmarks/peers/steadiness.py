"""What is asked of sdtriton alone: holding up at four times its capacity, and letting a short job through."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean, median

from .figures import forecast_error, percentile
from .traffic import Answer, Endpoint, Request, run_arrivals, run_callers, send_one

MakeRequests = Callable[[], Iterator[Request]]

_RUNS = 6


def measure_overload(
    server: Endpoint, make_requests: MakeRequests, max_wait: float, seconds: float
) -> dict[str, float]:
    """Runs under overload alternate with runs at peak load, so that a drift in the machine's speed falls on both.

    Each is counted for `seconds`, once its queue has filled. The peak's is as deep as is never refused.
    """

    def peak() -> float:
        filling = max_wait / 2
        return _steady_throughput(
            run_callers(server, make_requests(), 32, filling + seconds), filling, filling + seconds
        )

    peaks, throughputs, answers = [peak()], [], []
    for _ in range(_RUNS):
        run = run_arrivals(server, make_requests(), 4 * fmean(peaks), max_wait + seconds, grace=10 * max_wait)
        throughputs.append(_steady_throughput(run, max_wait, max_wait + seconds))
        answers += run
        peaks.append(peak())
    served = [answer for answer in answers if answer.picture]
    refused = [answer for answer in answers if answer.status == 503]
    return {
        "peak": fmean(peaks),
        "offered": 60 * len(answers) / _RUNS / (max_wait + seconds),
        "output": fmean(throughputs),
        "within_max_wait": sum(answer.latency <= max_wait for answer in served) / len(served),
        "refusal_p99": percentile([answer.latency for answer in refused], 99),
        "other_errors": len(answers) - len(served) - len(refused),
        "forecast_error": forecast_error(served),
    }


def measure_overtaking(server: Endpoint, request: Request, rounds: int) -> dict[str, float]:
    short, long = ({**request, "steps": steps, "strength": 1} for steps in (4, 50))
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


def _steady_throughput(answers: list[Answer], start: float, end: float) -> float:
    """A minute, between the queue's filling and its draining."""
    return 60 * sum(bool(each.picture) and start < each.sent + each.latency <= end for each in answers) / (end - start)
