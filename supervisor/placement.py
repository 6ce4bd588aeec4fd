"""Chooses the devices that each pipeline runs on here."""

import shlex
from pathlib import Path
from typing import NamedTuple

from ..client.reporting import Report
from ..hardware import gpus
from ..hardware.errors import HardwareError
from ..pipeline.engines import ENGINE_TITLES, ONNXRUNTIME, TENSORRT, tensorrt_library
from ..pipeline.engines.requirements import (
    require_cpu_precision,
    require_cuda_provider,
    require_gpus,
    require_tensorrt,
    require_torch_for_cuda,
)
from ..pipeline.spec.manifest import PLAN_FILE, Manifest, model_name


class Placement(NamedTuple):
    """Where a pipeline runs, with a description for people."""

    # One for each worker, by PyTorch's names.
    devices: tuple[str, ...]
    description: str

    @property
    def on_gpu(self) -> bool:
        return not self.devices[0].startswith("cpu")


def place(manifest: Manifest, repository: Path, allow_cpu: bool, warn: Report) -> Placement:
    """As `place_on_target`, but with `allow_cpu` a GPU's pipeline falls back to the CPU, with a warning."""
    try:
        return place_on_target(manifest, repository)
    except HardwareError as error:
        if not allow_cpu or manifest.target == "cpu":
            raise
        warn(f"Warning: {manifest.name} runs on the CPU, many times slower. {error.problem}.")
        engines = describe_engines(manifest).replace(ENGINE_TITLES[TENSORRT], ENGINE_TITLES[ONNXRUNTIME])
        return Placement(("cpu",), f"{engines} on the CPU")


def place_on_target(manifest: Manifest, repository: Path) -> Placement:
    """Finds the hardware that the pipeline was exported for. Raises HardwareError if it can't run here."""
    if manifest.target == "cpu":
        require_cpu_precision(manifest.precision)
        return Placement(("cpu",), f"{describe_engines(manifest)} on the CPU")
    if manifest.target == "cuda":
        return place_on_gpus(manifest, repository)
    raise HardwareError(
        f"{manifest.name} was exported for {manifest.target}, and this sdtriton knows cpu, cuda",
        fix="upgrade it, or export again",
    )


def place_on_gpus(manifest: Manifest, repository: Path) -> Placement:
    engines = {record.engine for record in manifest.graphs.values()}
    devices = require_gpus(
        TENSORRT if TENSORRT in engines else manifest.engine,
        f"to run {manifest.name} slowly on the CPU give `ops serve` --allow-cpu, or export it with --target cpu",
    )
    if ONNXRUNTIME in engines:
        require_cuda_provider()
    if TENSORRT in engines:
        _require_plans(manifest, repository, devices[0])
    require_torch_for_cuda()
    names = tuple(f"cuda:{index}" for index in range(len(devices)))
    return Placement(names, f"{describe_engines(manifest)} on {len(devices)} x {devices[0].name}")


def describe_engines(manifest: Manifest) -> str:
    return " and ".join(dict.fromkeys(ENGINE_TITLES[record.engine] for record in manifest.graphs.values()))


def _require_plans(manifest: Manifest, repository: Path, gpu: gpus.Gpu) -> None:
    """Raises HardwareError unless each TensorRT plan was built for this GPU, by this TensorRT."""
    rebuild = f"run `ops build --repository {shlex.quote(str(repository))}`"
    built_by = set()
    for graph in (graph for graph, record in manifest.graphs.items() if record.engine == TENSORRT):
        plan, path = manifest.plans.get(graph), repository / model_name(manifest.name, graph) / PLAN_FILE
        if not plan or not path.is_file() or path.stat().st_size != plan.size:
            raise HardwareError(f"{path} is {'incomplete' if plan else 'not built yet'}", fix=rebuild)
        if plan.gpu != gpu.kind:
            raise HardwareError(f"{path} was built for {plan.gpu}, and this is {gpu.kind}", fix=rebuild)
        built_by.add(plan.tensorrt)
    version = tensorrt_library.tensorrt_version(require_tensorrt())
    if built_by != {version}:
        raise HardwareError(
            f"{manifest.name} was built by TensorRT {', '.join(sorted(built_by))}, and this is {version}", fix=rebuild
        )
