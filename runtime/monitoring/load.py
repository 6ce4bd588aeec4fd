"""A pipeline's load over the last few seconds, and its bottleneck."""

import json
from statistics import fmean
from typing import Any, NamedTuple

from ..state.device_queue import DeviceQueue
from .counters import Counts
from .cpu import CpuSeconds

OUTCOMES = ("done", "refused", "cancelled", "expired", "invalid", "failed")
_RECENT_PICTURES = 20
_STEPS_OR_PIXELS = "fewer steps or pixels, or a faster device, would help"


class Reading(NamedTuple):
    time: float
    counts: Counts
    cpu: CpuSeconds


def read_backlog(queues: list[DeviceQueue]) -> tuple[int, float]:
    """The requests on all these devices, and the seconds until the last of them ends."""
    counts, seconds = zip(*(queue.backlog() for queue in queues), strict=True)
    return sum(counts), max(seconds)


def report_load(queues: list[DeviceQueue], graphs: tuple[str, ...], before: Reading, now: Reading) -> dict[str, Any]:
    queue, seconds = queues[0], max(now.time - before.time, 1e-3)

    def lately(name: str) -> dict[str, float]:
        return {
            key[2]: value - before.counts.get(key, 0)
            for key, value in now.counts.items()
            if key[:2] == (queue.pipeline, name)
        }

    calls, busy = lately("unet_calls"), lately("device_busy_seconds")
    rows = sum(int(size) * count for size, count in calls.items())
    cpu = CpuSeconds(*(max(0, new - old) for new, old in zip(now.cpu, before.cpu, strict=True)))
    all_cores = max(cpu.server + cpu.others + cpu.idle, 1e-3)
    queued, backlog_seconds = read_backlog(queues)
    load = {
        "queued": queued,
        "backlog_seconds": round(backlog_seconds, 2),
        "max_wait": queue.max_wait,
        "closed": queue.why_closed or queue.ledger.fact("starting"),
        "requests": {outcome: int(now.counts.get((queue.pipeline, "requests", outcome), 0)) for outcome in OUTCOMES},
        "restarts": int(now.counts.get(("", "restarts", ""), 0)),
        "timings": _recent_timings(queue),
        "window_seconds": round(seconds, 1),
        "pictures_a_minute": round(60 * sum(lately("pictures").values()) / seconds, 1),
        "refusals_a_minute": round(60 * lately("requests").get("refused", 0) / seconds, 1),
        "rows_a_call": round(rows / max(1, sum(calls.values())), 2),
        "busy": {graph: round(min(1, busy.get(graph, 0) / seconds / len(queues)), 3) for graph in (*graphs, *busy)},
        "cpu": {
            **{user: round(getattr(cpu, user) / all_cores, 3) for user in ("server", "others", "idle")},
            "throttled": round(min(1, cpu.throttled / seconds), 3),
        },
    }
    bottleneck, advice = name_bottleneck(load, queue.device)
    return {**load, "bottleneck": bottleneck, "advice": advice}


def name_bottleneck(load: dict[str, Any], device: str) -> tuple[str, str]:
    cpu, busy = load["cpu"], load["busy"]
    graph = max(busy, key=busy.get)
    working = min(1, sum(busy.values()))
    if not load["queued"] and working < 0.01:
        return "none", "the server is idle"
    if cpu["idle"] < 0.1 and cpu["others"] >= 0.3:
        return "cpu", f"starved, since other programs take {cpu['others']:.0%} of it; stop them or move them"
    if cpu["throttled"] >= 0.3:
        return "cpu", f"starved, since a CPU limit holds the server back {cpu['throttled']:.0%} of the time; raise it"
    if cpu["idle"] < 0.1 and not device.startswith("cpu"):
        return "cpu", "starved, since it has no time left to feed the GPU; give the server more cores"
    if working >= 0.8:
        return graph, f"it works {busy[graph]:.0%} of the time; {_STEPS_OR_PIXELS}"
    timings = load["timings"]
    if load["queued"] > 1 and timings and (stage := max(timings, key=timings.get)) in ("prepare", "finish"):
        cure = "send smaller photos" if stage == "prepare" else "ask for JPEG"
        return stage, f"the device waits for it {1 - working:.0%} of the time; {cure}"
    if load["queued"] > 1 and working < 0.5 and timings.get("queue", 0) > timings.get("denoise", 0):
        return "queue", "other pipelines are using the device"
    return "none", f"the device has {1 - working:.0%} of its time to spare"


def _recent_timings(queue: DeviceQueue) -> dict[str, float]:
    rest = "timings WHERE pipeline = ? ORDER BY id DESC LIMIT ?"
    pictures = [json.loads(text) for (text,) in queue.ledger.read(["seconds"], rest, queue.pipeline, _RECENT_PICTURES)]
    return {stage: round(fmean(picture[stage] for picture in pictures), 4) for stage in (pictures or [{}])[0]}
