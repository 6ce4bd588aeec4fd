"""The JSON of `ops bench`, as saved in results.json. Users' programs read these keys, so none may change."""

from typing import TypedDict


class MeasurementJson(TypedDict, total=False):
    """What was measured at one level of load. A level at which the server rejected a request has none of these."""

    requests: int
    pictures_a_minute: float
    # In seconds, under the keys p50, p95 and p99.
    latency: dict[str, float]
    # The mean seconds in each stage.
    timings: dict[str, float]
    # The mean batch size of a UNet call.
    rows_a_call: float


class LevelJson(MeasurementJson):
    """One level of load, which has either a concurrency or a rate."""

    level: str
    concurrency: int | None
    rate_a_minute: float | None
    # The server's message, if it rejected a request.
    refused: str | None
    # The perf_analyzer command that repeats this level.
    command: str


class LoadTestJson(TypedDict):
    """A whole load test."""

    url: str
    name: str
    perf_analyzer: str
    inputs: int
    levels: list[LevelJson]
