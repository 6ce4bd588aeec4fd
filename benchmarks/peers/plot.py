from pathlib import Path

from matplotlib.figure import Figure


def plot_latency_over_time(runs: dict[str, list[list[float]]], title: str, path: Path) -> None:
    """Each run has a [sent, latency, status] for each request."""
    figure = Figure((8, 4), layout="constrained")
    axes = figure.subplots()
    for label, answers in runs.items():
        if not answers:
            axes.scatter([], [], s=5, label=f"{label} (no answer yet)")
        for served in (True, False):
            points = [(sent + latency, latency) for sent, latency, status in answers if (status == 200) == served]
            if points:
                name = label if served else f"{label.partition(':')[0]}: refused"
                times, latencies = zip(*points, strict=True)
                axes.scatter(times, latencies, s=5, label=name, color=None if served else "grey")
    axes.set(title=title, xlabel="when the answer came, s", ylabel="latency, s")
    axes.legend(markerscale=3, loc="upper left", fontsize=9)
    figure.savefig(path, dpi=100)
