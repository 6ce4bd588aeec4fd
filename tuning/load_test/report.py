"""Presents a load test's results as a table, a JSON file and a plot."""

import io
import json
from pathlib import Path

from ...client.files.output_files import write_over
from ...client.reporting import Report
from .schemas import LevelJson, LoadTestJson

_COLUMNS = ("pictures/min", "p50 s", "p95 s", "p99 s", "queued s", "rows/call")


def format_table(levels: list[LevelJson]) -> str:
    lines = [f"{'load':<18}" + "".join(f"{title:>14}" for title in _COLUMNS)]
    for level in levels:
        if level["refused"]:
            lines.append(f"{level['level']:<18}refused: {level['refused']}")
            continue
        seconds = [f"{value:.2f}" for value in (*level["latency"].values(), level["timings"]["queue"])]
        cells = [f"{level['pictures_a_minute']:.1f}", *seconds, f"{level['rows_a_call']:.1f}"]
        lines.append(f"{level['level']:<18}" + "".join(f"{cell:>14}" for cell in cells))
    return "\n".join(lines)


def save_results(results: LoadTestJson, folder: Path, report: Report) -> list[Path]:
    """Saves the JSON, and the plot if matplotlib is installed. Returns the files' paths."""
    saved = [write_over(folder / "results.json", json.dumps(results, indent=2).encode())]
    try:
        saved.append(write_over(folder / "plot.png", _plot(results["levels"], results["name"])))
    except ImportError:
        report("Warning: the plot needs matplotlib; run `pip install matplotlib`")
    return saved


def _plot(levels: list[LevelJson], name: str) -> bytes:
    """Returns a PNG of the throughput and the latency at each level."""
    from matplotlib.figure import Figure

    figure = Figure((10, 4), layout="constrained")
    throughput_axes, latency_axes = figure.subplots(1, 2)
    positions = [position for position, level in enumerate(levels) if not level["refused"]]
    measured = [levels[position] for position in positions]
    throughput_axes.bar(positions, [level["pictures_a_minute"] for level in measured], 0.6)
    for percentile in ("p99", "p95", "p50"):
        latency_axes.plot(positions, [level["latency"][percentile] for level in measured], marker="o", label=percentile)
    latency_axes.legend()

    labels = [_axis_label(level) for level in levels]
    rotation = 30 if len(levels) > 4 else 0
    for axes, title in ((throughput_axes, "pictures a minute"), (latency_axes, "latency, seconds")):
        axes.set(title=f"{name}: {title}", xlim=(-0.5, len(levels) - 0.5), ylim=(0, None))
        axes.set_xticks(range(len(levels)), labels, rotation=rotation)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110)
    return file.getvalue()


def _axis_label(level: LevelJson) -> str:
    if level["refused"]:
        return f"{level['level']}\n(refused)"
    return level["level"]
