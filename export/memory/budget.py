"""Works out how much memory a pipeline may be planned for."""

from typing import NamedTuple

from ...pipeline.spec.cpu_memory import MARGIN
from ...pipeline.spec.manifest import Manifest
from ...pipeline.spec.sharing import added_bytes, scratch_bytes

# For `--defer-build`, where the card is not known: an L4, an A10 or an RTX 4090.
DEFERRED_BYTES = 24 * 10**9
# Free memory moves by less than this share from day to day, and that should rebuild nothing.
_DRIFT = 0.1


class MemoryBudget(NamedTuple):
    """The memory of a GPU or a machine, in bytes, and how the repository's pipelines share it."""

    total: int
    # Where the total comes from, in words for the user, such as `--gpu-memory`.
    origin: str
    # What each of the repository's other pipelines takes of it.
    others: dict[str, int]
    # What an earlier export of this pipeline got of this same budget. Pipelines exported since have left that free.
    granted: int = 0
    # A pipeline that is expected to have the same graphs, so that the two take this budget together.
    shared_with: str | None = None

    @property
    def available_bytes(self) -> int:
        """What this pipeline may use: the total, less a safety margin and the other pipelines."""
        return max(self.granted, int(self.total * (1 - MARGIN)) - sum(self.others.values()))


def budget_of(total: int, origin: str, name: str, pipelines: list[Manifest], on_gpu: bool) -> MemoryBudget:
    """Returns the budget of the pipeline `name`, in a repository that now holds `pipelines`."""
    beside = [each for each in pipelines if bool(each.profiles) == on_gpu]
    others, granted = _needs([each for each in beside if each.name != name], on_gpu), 0
    for manifest in beside:
        if manifest.name == name and manifest.memory and manifest.memory.budget_bytes == total:
            granted = min(_needs([manifest], on_gpu)[name], manifest.memory.room_bytes)
    return MemoryBudget(total, origin, others, granted)


def card_budget(total: int, free: int, name: str, pipelines: list[Manifest]) -> MemoryBudget:
    """Returns the budget on a GPU that has `total` bytes, of which `free` are free now."""
    replaced = [each.memory for each in pipelines if each.name == name and each.memory and each.gpu_bytes]
    earlier = replaced[0].budget_bytes if replaced else None
    usable = _usable_bytes(total, free, sum(_needs(pipelines, on_gpu=True).values()), earlier)
    origin = "free on the GPU"
    if usable == earlier and usable != free:
        origin = "as in the last export"
    return budget_of(usable, origin, name, pipelines, on_gpu=True)


def _needs(pipelines: list[Manifest], on_gpu: bool) -> dict[str, int]:
    """Returns what each pipeline takes when a server starts with them all. What they share counts once."""
    ordered = sorted(pipelines, key=scratch_bytes, reverse=True)
    return dict(zip((each.name for each in ordered), added_bytes(ordered, on_gpu), strict=True))


def _usable_bytes(total: int, free: int, held: int, earlier: int | None) -> int:
    """Returns how much of a GPU the repository's pipelines may use together.

    `held` is what they take when they are served, and `earlier` is the budget of the export that is being replaced.
    """
    # The same export gives the same memory plan, even while the pipeline that it made is being served.
    if earlier and earlier <= total and free <= earlier * (1 + _DRIFT) and earlier * (1 - MARGIN) <= free + held:
        return earlier
    # We can't see which process uses the memory, least of all in a container. But a server takes most of its share at
    # once, so this much use suggests that our own pipelines are being served, and their memory counts as usable.
    if total - free >= held / 2:
        return min(total, free + held)
    return free
