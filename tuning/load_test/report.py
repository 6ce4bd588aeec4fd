"""A benchmark's table and plot."""

import io
from typing import Any

Results = list[dict[str, Any]]

_COLUMNS = ("pictures/min", "p50 s", "p95 s", "p99 s", "queued s", "rows/call")


def format_table(results: Results) -> str:
    lines = [f"{'load':<18}" + "".join(f"{title:>14}" for title in _COLUMNS)]
    for result in results:
        if result["refused"]:
            lines.append(f"{result['level']:<18}refused: {result['refused']}")
            continue
        seconds = [f"{value:.2f}" for value in (*result["latency"].values(), result["timings"]["queue"])]
        cells = [f"{result['pictures_a_minute']:.1f}", *seconds, f"{result['rows_a_call']:.1f}"]
        lines.append(f"{result['level']:<18}" + "".join(f"{cell:>14}" for cell in cells))
    return "\n".join(lines)


def draw_plot(results: Results, name: str) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure((10, 4), layout="constrained")
    output, latency = figure.subplots(1, 2)
    served = {place: result for place, result in enumerate(results) if not result["refused"]}
    output.bar(list(served), [result["pictures_a_minute"] for result in served.values()], 0.6)
    for share in ("p99", "p95", "p50"):
        latency.plot(list(served), [result["latency"][share] for result in served.values()], marker="o", label=share)
    latency.legend()
    labels = [result["level"] + "\n(refused)" * bool(result["refused"]) for result in results]
    for axes, title in ((output, "pictures a minute"), (latency, "latency, seconds")):
        axes.set(title=f"{name}: {title}", xlim=(-0.5, len(results) - 0.5), ylim=(0, None))
        axes.set_xticks(range(len(results)), labels, rotation=30 if len(results) > 4 else 0)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110)
    return file.getvalue()
