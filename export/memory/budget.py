"""Works out how much memory a pipeline may be planned for."""

from typing import NamedTuple

from ...pipeline.spec.cpu_memory import MARGIN
from ...pipeline.spec.manifest import Manifest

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

    @property
    def available_bytes(self) -> int:
        """What this pipeline may use: the total, less a safety margin and the other pipelines."""
        return max(self.granted, int(self.total * (1 - MARGIN)) - sum(self.others.values()))


def budget_of(total: int, origin: str, name: str, pipelines: list[Manifest], on_gpu: bool) -> MemoryBudget:
    """Returns the budget of the pipeline `name`, in a repository that now holds `pipelines`."""
    others, granted = {}, 0
    for manifest in pipelines:
        memory = manifest.memory
        if bool(manifest.profiles) != on_gpu:
            continue
        # A CPU's working memory is given back after each image, so only the weights are sure to be held.
        need = manifest.gpu_bytes if on_gpu else manifest.weight_file_bytes
        if manifest.name != name:
            others[manifest.name] = need
        elif memory and memory.budget_bytes == total:
            granted = min(need, memory.room_bytes)
    return MemoryBudget(total, origin, others, granted)


def card_budget(total: int, free: int, name: str, pipelines: list[Manifest]) -> MemoryBudget:
    """Returns the budget on a GPU that has `total` bytes, of which `free` are free now."""
    replaced = [each.memory for each in pipelines if each.name == name and each.memory and each.gpu_bytes]
    earlier = replaced[0].budget_bytes if replaced else None
    usable = _usable_bytes(total, free, sum(manifest.gpu_bytes for manifest in pipelines), earlier)
    origin = "free on the GPU"
    if usable == earlier and usable != free:
        origin = "as in the last export"
    return budget_of(usable, origin, name, pipelines, on_gpu=True)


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
