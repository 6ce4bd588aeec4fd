"""What caching and 8-bit weights cost, on the trained demo transformer at its default of 28 steps."""

from pathlib import Path

from sdtriton.export.demo import DEMO_FOLDERS

from ..speed.quality import score_runs
from ..speed.serving import Figures, export


def measure_quality(folder: Path) -> Figures:
    model, repository = DEMO_FOLDERS["demo-transformer"], folder / "demo-transformer-models"
    export(model, repository)
    export(model, repository, "int8", "--precision", "int8")
    cached = {f"cache_interval {interval}": {"cache_interval": interval} for interval in (2, 3)}
    figures = score_runs(repository, {"sd": {"exact": {}, **cached}, "int8": {"int8": {}}})
    exact = figures["exact: prompts followed, %"]
    lost = {f"points lost to {name}": exact - figures[f"{name}: prompts followed, %"] for name in (*cached, "int8")}
    return figures | lost
