"""Measures one level of load, with one run of perf_analyzer."""

import json
import math
import re
import subprocess
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ...client.address import Address
from ...client.errors import Reason, SdtritonError, UnavailableError, without_row
from ...client.reason_codes import parse_error
from .perf_analyzer import PerfAnalyzer
from .schemas import MeasurementJson
from .unnamed_files import unnamed_pipe

_SECONDS_PER_LEVEL = 20


class LevelRejectedError(SdtritonError):
    """The server rejected a request at this level of load. perf_analyzer stops at its first error."""


class Level(NamedTuple):
    """A level of load. Exactly one of the two fields is set."""

    # The number of clients, each of which waits for its answer before it sends again.
    concurrency: int = 0
    # Poisson arrivals, in requests per minute.
    rate: float = 0

    @property
    def label(self) -> str:
        if self.rate:
            return f"{self.rate:g} a minute"
        if self.concurrency == 1:
            return "1 caller"
        return f"{self.concurrency} callers"

    def default_request_count(self, idle_latency: float) -> int:
        """Returns how many requests take about 20 seconds, given the seconds that one takes on an idle server."""
        if self.rate:
            return max(10, math.ceil(self.rate / 60 * _SECONDS_PER_LEVEL))
        one_at_a_time = round(_SECONDS_PER_LEVEL / max(idle_latency, 0.01))
        return max(3, 2 * self.concurrency, min(1000, one_at_a_time))


def perf_analyzer_arguments(address: Address, name: str, input_file: Path, level: Level, count: int) -> list[str]:
    """Returns the arguments that send `count` requests to the pipeline `name`, at this level of load."""
    arguments = ["-m", name, *_address_arguments(address), "--input-data", str(input_file)]
    if level.rate:
        # The range's end is 1 by default, so a lower rate alone would stand for several.
        per_second = f"{level.rate / 60:.8f}"
        arguments += ["--request-rate-range", f"{per_second}:{per_second}", "--request-distribution", "poisson"]
    else:
        arguments += ["--concurrency-range", str(level.concurrency)]
    # It refuses fewer than one for each caller, or than a second's worth.
    arguments += ["--request-count", str(max(count, level.concurrency, math.ceil(level.rate / 60)))]
    # Otherwise each thread would start at the first input, and would wait for its answer before sending again.
    arguments += ["--async", "--max-threads", "1"]
    return arguments


def measure(binary: PerfAnalyzer, arguments: list[str], level: Level) -> MeasurementJson:
    """Runs perf_analyzer, and returns throughput and latency. Raises LevelRejectedError if the load is too high."""
    with unnamed_pipe() as (export_path, export):
        run = binary.run(*arguments, "--profile-export-file", export_path)
    if run.returncode or not export.result():
        raise _error_of_failed_run(run, level)
    requests = json.loads(export.result(), object_hook=_without_images)["experiments"][0]["requests"]
    return _summarise(requests)


def _address_arguments(address: Address) -> list[str]:
    if address.grpc and address.tls:
        return ["-u", address.target, "-i", "grpc", "--ssl-grpc-use-ssl"]
    if address.grpc:
        return ["-u", address.target, "-i", "grpc"]
    if address.tls:
        return ["-u", f"https://{address.target}", "-i", "http"]
    return ["-u", address.target, "-i", "http"]


def _error_of_failed_run(run: "subprocess.CompletedProcess[str]", level: Level) -> SdtritonError:
    if server_error := re.search(r"had error: (?:in ensemble '[^']*', )?(.*)", run.stdout):
        cause = server_error[1]
    elif usage_error := re.match(r"Error: (.*)", run.stdout):
        # The whole of its help comes after that.
        cause = usage_error[1]
    elif run.stdout.strip():
        cause = run.stdout.strip().splitlines()[-1]
    else:
        cause = f"status {run.returncode}"
    if error := parse_error(cause.rstrip()):
        if _is_rejection(error):
            return LevelRejectedError(str(error))
        cause = str(error)
    return SdtritonError(f"perf_analyzer failed at {level.label}: {without_row(cause[:300])}")


def _is_rejection(error: SdtritonError) -> bool:
    """Tells whether the server turned the request away, or ran out of time for it, rather than failed."""
    if not isinstance(error, UnavailableError):
        return False
    return error.retry_after is not None or error.reason is Reason.DEADLINE_PASSED


def _summarise(requests: list[dict[str, Any]]) -> MeasurementJson:
    """Computes the figures from each request's timestamps, since perf_analyzer's summary rounds up to whole seconds."""
    sent_ns = np.array([request["timestamp"] for request in requests])
    answered_ns = np.array([request["response_timestamps"][-1] for request in requests])
    latencies = (answered_ns - sent_ns) / 1e9
    infos = [json.loads(request["response_outputs"][-1]["info"]) for request in requests]
    return {
        "requests": len(requests),
        "pictures_a_minute": round(60e9 * len(requests) / (answered_ns.max() - sent_ns.min()), 2),
        "latency": {f"p{percent}": round(float(np.percentile(latencies, percent)), 4) for percent in (50, 95, 99)},
        "timings": {stage: round(fmean(info["timings"][stage] for info in infos), 4) for stage in infos[0]["timings"]},
        "rows_a_call": round(fmean(info["rows_a_call"] for info in infos), 2),
    }


def _without_images(fields: dict[str, Any]) -> dict[str, Any]:
    """Drops each request's inputs and output image as the export is parsed, to save memory."""
    return {key: value for key, value in fields.items() if key not in ("request_inputs", "image")}
