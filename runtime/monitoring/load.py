"""Reports a pipeline's load over the last few seconds, and names its bottleneck."""

from statistics import fmean
from typing import NamedTuple, get_args

from ...client.schemas import Load, Outcome
from ..state.counter_table import CounterKey, CounterName
from ..state.device_queue import DeviceQueue, total_backlog
from .cpu import CpuSeconds

OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
_TIMED_IMAGES = 20


class Reading(NamedTuple):
    """The server's running totals at one moment."""

    time: float
    counters: dict[CounterKey, float]
    cpu: CpuSeconds


def report_load(queues: list[DeviceQueue], graphs: tuple[str, ...], before: Reading, now: Reading) -> Load:
    """Describes the time between two readings. `queues` has the pipeline's queue on each of its devices."""
    state, pipeline = queues[0].state, queues[0].pipeline
    seconds = max(now.time - before.time, 1e-3)

    def increase(name: CounterName) -> dict[tuple[str, ...], float]:
        """How much a counter has risen, by its labels."""
        keys = [key for key in now.counters if (key.pipeline, key.name) == (pipeline, name)]
        return {key.labels: now.counters[key] - before.counters.get(key, 0) for key in keys}

    calls = {int(batch_size): count for (batch_size,), count in increase("unet_calls").items()}
    mean_batch_size = sum(batch_size * count for batch_size, count in calls.items()) / max(1, sum(calls.values()))
    busy_seconds = dict.fromkeys(graphs, 0.0)
    for (graph,), busy in increase("device_busy_seconds").items():
        busy_seconds[graph] = busy
    backlog, server, not_ready = total_backlog(queues), state.status.read(), state.status.why_not_ready(pipeline)
    load = Load(
        queued=backlog.requests,
        backlog_seconds=round(backlog.seconds, 2),
        max_wait=server.max_wait,
        closed=None,
        closed_reason=None,
        retry_after=None,
        requests={each: int(now.counters.get(CounterKey(pipeline, "requests", (each,)), 0)) for each in OUTCOMES},
        restarts=server.restarts,
        timings=_mean_timings(state.counters.latest_timings(pipeline, _TIMED_IMAGES)),
        window_seconds=round(seconds, 1),
        pictures_a_minute=round(60 * sum(increase("pictures").values()) / seconds, 1),
        refusals_a_minute=round(60 * increase("requests").get(("refused",), 0) / seconds, 1),
        rows_a_call=round(mean_batch_size, 2),
        busy={graph: round(min(1, busy / seconds / len(queues)), 3) for graph, busy in busy_seconds.items()},
        cpu=_cpu_shares(before.cpu, now.cpu, seconds),
        bottleneck="",
        advice="",
    )
    if not_ready:
        load["closed"] = str(not_ready)
        load["closed_reason"] = not_ready.reason.value
        load["retry_after"] = not_ready.retry_after
    load["bottleneck"], load["advice"] = name_bottleneck(load, queues[0].device)
    return load


def name_bottleneck(load: Load, device: str) -> tuple[str, str]:
    """Returns what limits the pipeline's throughput, and advice about it."""
    cpu, busy, timings = load["cpu"], load["busy"], load["timings"]
    utilisation = min(1, sum(busy.values()))
    if not load["queued"] and utilisation < 0.01:
        return "none", "the server is idle"
    if cpu["idle"] < 0.1 and cpu["others"] >= 0.3:
        return "cpu", f"starved, since other programs take {cpu['others']:.0%} of it; stop them or move them"
    if cpu["throttled"] >= 0.3:
        return "cpu", f"starved, since a CPU limit holds the server back {cpu['throttled']:.0%} of the time; raise it"
    if cpu["idle"] < 0.1 and not device.startswith("cpu"):
        return "cpu", "starved, since it has no time left to feed the GPU; give the server more cores"
    if utilisation >= 0.8:
        graph = max(busy, key=busy.__getitem__)
        return graph, f"it works {busy[graph]:.0%} of the time; fewer steps or pixels, or a faster device, would help"
    if load["queued"] > 1 and timings:
        slowest_stage = max(timings, key=timings.__getitem__)
        fixes = {"prepare": "send smaller photos", "finish": "ask for JPEG"}
        if slowest_stage in fixes:
            return slowest_stage, f"the device waits for it {1 - utilisation:.0%} of the time; {fixes[slowest_stage]}"
        if utilisation < 0.5 and timings["queue"] > timings["denoise"]:
            return "queue", "other pipelines are using the device"
    return "none", f"the device has {1 - utilisation:.0%} of its time to spare"


def _cpu_shares(before: CpuSeconds, now: CpuSeconds, seconds: float) -> dict[str, float]:
    used = CpuSeconds(*(max(0, new - old) for new, old in zip(now, before, strict=True)))
    total = max(used.server + used.others + used.idle, 1e-3)
    return {
        "server": round(used.server / total, 3),
        "others": round(used.others / total, 3),
        "idle": round(used.idle / total, 3),
        "throttled": round(min(1, used.throttled / seconds), 3),
    }


def _mean_timings(images: list[dict[str, float]]) -> dict[str, float]:
    if not images:
        return {}
    return {stage: round(fmean(timings[stage] for timings in images), 4) for stage in images[0]}
