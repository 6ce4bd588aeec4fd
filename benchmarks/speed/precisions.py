"""One guided step at 512 px in bf16 and int8, each alternating with fp32."""

from functools import partial
from pathlib import Path

from sdtriton.model_repository.manifest_file import read_manifest
from sdtriton.pipeline.engines.openvino_engine import cpu_has_bf16

from .. import sd15
from .serving import Figures, export, serving
from .step import run_alternately, served_step


def lower_precisions() -> list[str]:
    return ["bf16", "int8"] if cpu_has_bf16() else ["int8"]


def measure_precisions(folder: Path) -> Figures:
    model, figures = sd15.ensure(folder), {}
    repository = export(model, folder / "models")
    for precision in lower_precisions():
        export(model, repository, precision, "--precision", precision)
        with serving(repository) as exact, serving(repository, precision) as lower:
            seconds = run_alternately({"fp32": partial(served_step, exact), precision: partial(served_step, lower)})
        figures[f"{precision}, s"] = seconds[precision]
        figures[f"{precision}, times fp32"] = seconds["fp32"] / seconds[precision]
        figures[f"{precision}, the error that export reports"] = (
            read_manifest(repository, precision).graphs["unet"].error
        )
    return figures
