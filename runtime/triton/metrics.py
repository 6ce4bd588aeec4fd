"""Publishes the shared state's figures as Prometheus metrics, on Triton's metrics port.

One process publishes for all the pipelines: two that shared a metric family would free it under each other.
"""

from typing import Any, NamedTuple

import triton_python_backend_utils as pb_utils

from ..monitoring.load import OUTCOMES
from ..state.counter_table import CounterKey, CounterName
from ..state.device_queue import DeviceQueue, total_backlog
from ..state.shared_state import LoadedPipeline, SharedState


class _Counter(NamedTuple):
    # Beside `pipeline`, and in the order of CounterKey's labels.
    labels: tuple[str, ...]
    help: str


_COUNTERS: dict[CounterName, _Counter] = {
    "requests": _Counter(("outcome",), "Requests, by how they ended"),
    "pictures": _Counter((), "Pictures made"),
    "key_pictures": _Counter(("key",), "Pictures made, by the API key's name"),
    "key_device_seconds": _Counter(("key",), "The device's time, by the API key's name"),
    "unet_calls": _Counter(("rows",), "Calls to the UNet or transformer, by their rows"),
    "graph_calls": _Counter(
        ("graph", "rows"), "Calls to each graph, by their rows, those that time it at the start included"
    ),
    "device_busy_seconds": _Counter(("graph",), "Time with a call to the graph in flight"),
    "out_of_memory": _Counter(("graph",), "Calls that ran out of memory"),
}
_GAUGES = {
    "backlog_seconds": "Predicted time for the device to end all that it has accepted",
    "queued_requests": "Requests that the device has accepted and not ended",
}
_BUCKETS = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 45, 60, 120, 300, 600]


class Metrics:
    """Triton's metric objects. Call `publish` often, to bring them up to date."""

    def __init__(self, state: SharedState) -> None:
        self._state = state
        family = pb_utils.MetricFamily
        self._families = {
            **{name: family(f"sdtriton_{name}_total", each.help, family.COUNTER) for name, each in _COUNTERS.items()},
            **{name: family(f"sdtriton_{name}", text, family.GAUGE) for name, text in _GAUGES.items()},
            "restarts": family("sdtriton_restarts_total", "Restarts after a process died", family.COUNTER),
            "stage_seconds": family("sdtriton_stage_seconds", "A picture's time in each stage", family.HISTOGRAM),
        }
        self._metrics: dict[tuple[str, ...], Any] = {}
        self._published_totals: dict[CounterKey, float] = {}
        self._last_timing_id = 0
        # Each restart makes a new Triton, so the count never changes here.
        self._metric("restarts").increment(state.status.read().restarts)

    def publish(self) -> None:
        if not self._state.has_changed():
            return
        pipelines = self._state.pipelines.all()
        self._publish_backlogs(pipelines)
        self._publish_counters(pipelines)
        self._publish_timings()

    def close(self) -> None:
        """Triton wants the metrics to go before their families."""
        self._metrics.clear()
        self._families.clear()

    def _publish_backlogs(self, pipelines: dict[str, LoadedPipeline]) -> None:
        for name, pipeline in pipelines.items():
            backlog = total_backlog([DeviceQueue(self._state, device, name) for device in pipeline.devices])
            self._metric("backlog_seconds", pipeline=name).set(backlog.seconds)
            self._metric("queued_requests", pipeline=name).set(backlog.requests)

    def _publish_counters(self, pipelines: dict[str, LoadedPipeline]) -> None:
        # A series starts at zero, so that a rate sees its first event.
        totals = {key: 0.0 for name, pipeline in pipelines.items() for key in _expected_keys(name, pipeline)}
        totals |= self._state.counters.totals()
        for key, total in totals.items():
            if total != self._published_totals.get(key):
                labels = dict(zip(_COUNTERS[key.name].labels, key.labels, strict=True))
                increase = max(0, total - self._published_totals.get(key, 0))
                self._metric(key.name, pipeline=key.pipeline, **labels).increment(increase)
                self._published_totals[key] = total

    def _publish_timings(self) -> None:
        for image in self._state.counters.timings_after(self._last_timing_id):
            self._last_timing_id = image.id
            for stage, seconds in {**image.timings, "total": sum(image.timings.values())}.items():
                self._metric("stage_seconds", pipeline=image.pipeline, stage=stage).observe(seconds)

    def _metric(self, name: str, **labels: str) -> Any:
        """Returns Triton's object for one series, and makes it if need be."""
        key = (name, *labels.values())
        if key not in self._metrics:
            options = {}
            if name == "stage_seconds":
                options["buckets"] = _BUCKETS
            self._metrics[key] = self._families[name].Metric(labels=labels, **options)
        return self._metrics[key]


def _expected_keys(name: str, pipeline: LoadedPipeline) -> list[CounterKey]:
    keys = [CounterKey(name, "pictures"), *(CounterKey(name, "requests", (outcome,)) for outcome in OUTCOMES)]
    for graph in pipeline.graphs:
        keys += [CounterKey(name, "device_busy_seconds", (graph,)), CounterKey(name, "out_of_memory", (graph,))]
    return keys
