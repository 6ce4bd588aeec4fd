"""A pipeline's memory plan: what it was asked for, what was chosen, and whether that fits."""

from dataclasses import dataclass, replace
from functools import cached_property

from ...pipeline.engines import ENGINE_TITLES
from ...pipeline.spec.manifest import GraphRecord, Manifest, MemoryRecord
from .budget import MemoryBudget
from .gpu import gpu_memory
from .host import serving_host_bytes
from .search import PlanConstraints, choose_cpu_setup, choose_gpu_setup
from .serving_setup import ServingSetup
from .sizes import ModelSizes

# For each constraint that a flag of `ops export` sets: that flag, and the constraint's value if it is left out.
_CONSTRAINT_FLAGS = {
    "max_batch": ("--max-batch", None),
    "vae_tile": ("--vae-tile", None),
    "max_size": ("--max-size", None),
    "is_engine_fixed": ("--engine", False),
}


@dataclass(frozen=True)
class MemoryPlan:
    """A model, the constraints on it and a memory budget, from which the best `setup` follows.

    It is immutable. To plan again under other constraints, use `with_constraints`.
    """

    sizes: ModelSizes
    constraints: PlanConstraints
    # This is GPU memory, or host memory if the pipeline is for a CPU.
    budget: MemoryBudget
    on_gpu: bool

    @cached_property
    def setup(self) -> ServingSetup:
        """The best setup that fits the budget, or the smallest if none does."""
        if self.on_gpu:
            return choose_gpu_setup(self.sizes, self.constraints, self.budget.available_bytes)
        return choose_cpu_setup(self.sizes, self.constraints, self.budget.available_bytes)

    @property
    def gpu_bytes(self) -> int:
        return gpu_memory(self.sizes, self.setup).total if self.on_gpu else 0

    @property
    def serving_host_bytes(self) -> int:
        return serving_host_bytes(self.sizes, self.setup, self.on_gpu)

    @property
    def required_bytes(self) -> int:
        """The bytes that the pipeline takes of its budget."""
        return self.gpu_bytes if self.on_gpu else self.serving_host_bytes

    @property
    def fits(self) -> bool:
        return self.required_bytes <= self.budget.available_bytes

    @property
    def is_refused(self) -> bool:
        """A UNet for a CPU gets only a warning, since it is small enough to be exported here for another machine."""
        return not self.fits and (self.on_gpu or bool(self.sizes.too_large_for_fp32))

    @property
    def flags(self) -> list[str]:
        """The flags that the user gave to constrain the memory plan."""
        return [flag for constraint, (flag, _) in _CONSTRAINT_FLAGS.items() if getattr(self.constraints, constraint)]

    def with_constraints(self, **changes: object) -> "MemoryPlan":
        return replace(self, constraints=replace(self.constraints, **changes))  # type: ignore[arg-type]

    def without_flags(self, flags: list[str]) -> "MemoryPlan":
        """Returns the memory plan that there would be if the user had left out these flags."""
        return self.with_constraints(
            **{constraint: unset for constraint, (flag, unset) in _CONSTRAINT_FLAGS.items() if flag in flags}
        )

    @property
    def scratch_allowed(self) -> int:
        """The most that TensorRT's shared scratch memory may come to."""
        return gpu_memory(self.sizes, self.setup).scratch + self.budget.available_bytes - self.required_bytes

    def applied_to(self, manifest: Manifest) -> Manifest:
        """Returns the manifest with this memory plan's limits, profiles, engines and memory record.

        If a TensorRT plan that is already built needs more scratch memory than was predicted, the record counts that.
        """
        setup, budget = self.setup, self.budget
        gpu_bytes, graphs = self.gpu_bytes, dict(manifest.graphs)
        if self.on_gpu:
            graphs = {graph: self._with_engine(graph, record) for graph, record in graphs.items()}
            built = [max(plan.scratch_sizes) for plan in manifest.plans.values()]
            gpu_bytes += max(0, max(built, default=0) - gpu_memory(self.sizes, setup).scratch)
        return replace(
            manifest,
            graphs=graphs,
            engine=graphs[manifest.architecture.denoisers[0]].engine,
            limits=setup.limits,
            profiles=setup.profiles,
            torch_past_profiles=list(setup.torch_past_profiles),
            quantized=list(setup.quantized),
            offloaded=list(setup.offloaded),
            memory=MemoryRecord(
                gpu_bytes,
                self.serving_host_bytes,
                budget.total,
                budget.available_bytes,
                self.constraints.engine,
                self.flags,
            ),
        )

    def _with_engine(self, graph: str, record: GraphRecord) -> GraphRecord:
        """Returns the record with its planned engine, and with the reason if that is a fallback."""
        engine = self.setup.engines[graph]
        if engine == self.constraints.engine:
            return replace(record, engine=engine, fallback_reason=None, failed_build=None)
        if graph in self.constraints.never_compiled or (graph in self.constraints.on_torch and record.fallback_reason):
            return replace(record, engine=engine)
        reason = f"{ENGINE_TITLES[self.constraints.engine]} would not fit in {self.budget.total / 1e9:.1f} GB"
        return replace(record, engine=engine, fallback_reason=reason, failed_build=None)
