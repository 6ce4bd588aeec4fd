"""The ledger's figures, as Prometheus metrics on Triton's metrics port.

One process publishes for all the pipelines: two that shared a family would free it under each other.
"""

import json
from typing import Any

import triton_python_backend_utils as pb_utils

from ..monitoring.counters import read_counts
from ..monitoring.load import OUTCOMES, read_backlog
from ..state.database import SharedState
from ..state.device_queue import DeviceQueue

# By the tally's name: its labels, and what it counts.
_COUNTERS = {
    "requests": ("outcome", "Requests, by how they ended"),
    "pictures": ("", "Pictures made"),
    "unet_calls": ("rows", "Calls to the UNet, by their rows"),
    "graph_calls": ("graph,rows", "Calls to each graph, by their rows, those that time it at the start included"),
    "device_busy_seconds": ("graph", "Time with a call to the graph in flight"),
    "out_of_memory": ("graph", "Calls that ran out of memory"),
    "restarts": ("", "Restarts after a process died"),
}
_GAUGES = {
    "backlog_seconds": "Predicted time for the device to end all that it has accepted",
    "queued_requests": "Requests that the device has accepted and not ended",
}
_BUCKETS = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 45, 60, 120, 300, 600]


class Metrics:
    def __init__(self, ledger: SharedState) -> None:
        self._ledger = ledger
        family = pb_utils.MetricFamily
        self._families = {
            **{name: family(f"sdtriton_{name}_total", text, family.COUNTER) for name, (_, text) in _COUNTERS.items()},
            **{name: family(f"sdtriton_{name}", text, family.GAUGE) for name, text in _GAUGES.items()},
            "stage_seconds": family("sdtriton_stage_seconds", "A picture's time in each stage", family.HISTOGRAM),
        }
        self._metrics: dict[tuple, Any] = {}
        self._published: dict[tuple, float] = {}
        self._last_timing = 0

    def publish(self) -> None:
        if not self._ledger.has_changed():
            return
        # Series start at zero, so that a rate sees their first event.
        counts = {("", "restarts", ""): 0.0}
        for fact, served in self._ledger.facts("served/").items():
            queues = [DeviceQueue(self._ledger, device, fact.removeprefix("served/")) for device in served["devices"]]
            queue = queues[0]
            counts |= {(queue.pipeline, "requests", outcome): 0 for outcome in OUTCOMES}
            for name in ("device_busy_seconds", "out_of_memory"):
                counts |= {(queue.pipeline, name, graph): 0 for graph in served["graphs"]}
            counts[queue.pipeline, "pictures", ""] = 0
            queued, backlog_seconds = read_backlog(queues)
            self._metric("backlog_seconds", pipeline=queue.pipeline).set(backlog_seconds)
            self._metric("queued_requests", pipeline=queue.pipeline).set(queued)
        for key, value in (counts | read_counts(self._ledger)).items():
            if value != self._published.get(key):
                pipeline, name, label = key
                labels = {
                    "pipeline": pipeline,
                    **dict(zip(_COUNTERS[name][0].split(","), label.split(","), strict=True)),
                }
                self._metric(name, **labels).increment(max(0, value - self._published.get(key, 0)))
                self._published[key] = value
        timings = self._ledger.read(
            ["id", "pipeline", "seconds"], "timings WHERE id > ? ORDER BY id", self._last_timing
        )
        for self._last_timing, pipeline, text in timings:
            stages = json.loads(text)
            for stage, seconds in {**stages, "total": sum(stages.values())}.items():
                self._metric("stage_seconds", pipeline=pipeline, stage=stage).observe(seconds)

    def close(self) -> None:
        """Triton wants the metrics to go before their families."""
        self._metrics.clear()
        self._families.clear()

    def _metric(self, name: str, **labels: str) -> Any:
        key = (name, *labels.values())
        if key not in self._metrics:
            buckets = {"buckets": _BUCKETS} if name == "stage_seconds" else {}
            given = {label: value for label, value in labels.items() if value}
            self._metrics[key] = self._families[name].Metric(labels=given, **buckets)
        return self._metrics[key]
