"""A target is a kind of hardware to export for. Each module in targets/ defines one, as its `TARGET`.

A target only exports and builds. supervisor/placement.py chooses the devices that serve a pipeline.

`ops --help` lists the targets on any machine, so a target imports heavy libraries only inside its methods.
"""

import importlib
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..client.reporting import Report
from ..hardware.errors import HardwareError
from ..pipeline.engines import ONNXRUNTIME
from ..pipeline.models.architecture import Architecture
from ..pipeline.spec.manifest import Manifest
from . import targets

if TYPE_CHECKING:
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    from .memory.memory_plan import MemoryPlan
    from .output.staging import Staging


# As a target, the best that this machine has. As an engine, whichever is faster here.
AUTO = "auto"


class Detection(NamedTuple):
    """Whether this machine has a target's hardware, and the reason in words for the user."""

    present: bool
    reason: str


class Target:
    """The base class of the targets. By default the graphs are ONNX files of any shape, run by ONNX Runtime."""

    # `--target auto` takes the target of highest rank that is present.
    rank = 0
    # The first of each is the default.
    engines: tuple[str, ...] = (ONNXRUNTIME,)
    precisions: tuple[str, ...] = ("fp32",)
    # Whether `build` does anything.
    has_build = False
    # Whether the graphs live in a GPU's memory, and so have optimization profiles.
    on_gpu = False

    @property
    def name(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    def detect(self) -> Detection:
        """Looks for this hardware on the machine."""
        raise NotImplementedError

    def engines_for(self, precision: str) -> tuple[str, ...]:
        """Returns the engines that can run this precision. The first is the default."""
        return self.engines

    def require_builder(self, engine: str, precision: str) -> None:
        """Raises HardwareError, quickly, unless `adapt_graph` and `build` can work on this machine."""

    def adapt_graph(
        self, graph: str, folder: Path, engine: str, precision: str, architecture: Architecture, report: Report
    ) -> str:
        """Rewrites a traced graph, in its model's folder, for this hardware. Returns the engine that will run it."""
        return engine

    def gpu_memory(self) -> tuple[int, int]:
        """Returns the total bytes and the free bytes of the GPU that has least. Only a target `on_gpu` is asked."""
        raise NotImplementedError

    def configure_stage(self, config: "ModelConfig") -> None:
        """Edits a stage's Triton config, which starts as the one for stock Triton on a CPU."""

    def configure_graph(self, graph: str, config: "ModelConfig", manifest: Manifest) -> None:
        """Edits a compiled graph's Triton config, which starts as the one for stock Triton on a CPU."""

    def build(
        self, manifest: Manifest, memory_plan: "MemoryPlan | None", staging: "Staging", report: Report
    ) -> Manifest:
        """Does the work in `staging` that only the serving machine can do, and returns the updated manifest.

        The ONNX files are already there. `memory_plan` is None for a pipeline of manifest format 1.
        """
        return manifest


def find_targets() -> dict[str, Target]:
    """Returns every target in targets/, by name."""
    names = sorted(module.name for module in pkgutil.iter_modules(targets.__path__))
    return {name: importlib.import_module(f"{targets.__name__}.{name}").TARGET for name in names}


def target_of(manifest: Manifest) -> Target:
    """Returns the target that the pipeline was exported for."""
    known = find_targets()
    if manifest.target not in known:
        raise HardwareError(
            f"{manifest.name} was exported for {manifest.target}, and this sdtriton knows {', '.join(known)}; "
            "upgrade it, or export again"
        )
    return known[manifest.target]


def choose_target(name: str, report: Report) -> Target:
    """Returns the target that `--target` names. For `auto` it detects one, and reports why."""
    if name != AUTO:
        return find_targets()[name]
    target, reason = detect_target()
    report(f"Target: {target.name}, since {reason}.")
    return target


def detect_target() -> tuple[Target, str]:
    """Returns the best target that this machine has, and the reason for choosing it."""
    reasons: list[str] = []
    for target in sorted(find_targets().values(), key=lambda target: -target.rank):
        present, reason = target.detect()
        if present:
            return target, ", and ".join(reasons) or reason
        reasons.append(reason)
    raise HardwareError(f"No target is present: {', '.join(reasons)}")
