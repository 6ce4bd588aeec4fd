"""One run of perf_analyzer, at one level of load."""

import json
import re
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ...client.errors import SdtritonError, without_row
from ...client.transport import Address
from .perf_analyzer import PerfAnalyzer
from .unnamed_files import nameless_pipe


class Level(NamedTuple):
    """One of the two: callers who each wait for their answer, or Poisson arrivals a minute."""

    callers: int = 0
    rate: float = 0

    @property
    def label(self) -> str:
        return f"{self.rate:g} a minute" if self.rate else f"{self.callers} caller{'s' * (self.callers > 1)}"


def perf_analyzer_command(address: Address, name: str, input_file: Path, level: Level, count: int) -> list[str]:
    target = f"https://{address.target}" if address.tls and not address.grpc else address.target
    load = ["--concurrency-range", str(level.callers)]
    if level.rate:
        load = ["--request-rate-range", f"{level.rate / 60:.8f}", "--request-distribution", "poisson"]
    return [
        *("-m", name, "-u", target, "-i", "grpc" if address.grpc else "http"),
        *(["--ssl-grpc-use-ssl"] if address.tls and address.grpc else []),
        *("--input-data", str(input_file), *load, "--request-count", str(max(count, level.callers))),
        # Each thread starts at the first input, and would wait for its answer before sending again.
        *("--async", "--max-threads", "1"),
    ]


def measure(binary: PerfAnalyzer, command: list[str], level: Level) -> dict[str, Any]:
    """From each request's own times. perf_analyzer's summary rounds the run up to whole seconds."""
    head = {"level": level.label, "concurrency": level.callers or None, "rate_a_minute": level.rate or None}
    with nameless_pipe() as (path, export):
        run = binary.run(*command, "--profile-export-file", path)
    if run.returncode or not export.result():
        error = re.search(r"had error: (?:in ensemble '[^']*', )?(.*)", run.stdout)
        cause = error[1] if error else (run.stdout.strip().splitlines() or [f"status {run.returncode}"])[-1]
        if "retry after" not in cause and "deadline passed" not in cause:
            raise SdtritonError(f"perf_analyzer failed at {level.label}: {without_row(cause[:300])}")
        # It stops at the first error.
        return {**head, "refused": cause}
    requests = json.loads(export.result(), object_hook=_without_pictures)["experiments"][0]["requests"]
    sent = np.array([request["timestamp"] for request in requests])
    answered = np.array([request["response_timestamps"][-1] for request in requests])
    latencies = (answered - sent) / 1e9
    infos = [json.loads(request["response_outputs"][-1]["info"]) for request in requests]
    return {
        **head,
        "refused": None,
        "requests": len(requests),
        "pictures_a_minute": round(60e9 * len(requests) / (answered.max() - sent.min()), 2),
        "latency": {f"p{share}": round(float(np.percentile(latencies, share)), 4) for share in (50, 95, 99)},
        "timings": {stage: round(fmean(info["timings"][stage] for info in infos), 4) for stage in infos[0]["timings"]},
        "rows_a_call": round(fmean(info["rows_a_call"] for info in infos), 2),
    }


def _without_pictures(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in ("request_inputs", "image")}
