"""Who is in the next call to the UNet. Plain code: no Triton, no torch, no clock."""

from collections.abc import Hashable
from typing import Generic, Protocol, TypeVar


class Batchable(Protocol):
    @property
    def batch_key(self) -> Hashable: ...

    @property
    def area(self) -> int: ...


T = TypeVar("T", bound=Batchable)


class Policy(Generic[T]):
    """Jobs that can share a call form a group. Groups take turns, a step each; within one, the oldest jobs run."""

    def __init__(self, max_batch: int, max_call_area: int) -> None:
        self._max_batch = max_batch
        self._max_call_area = max_call_area
        # In the order of their turns.
        self._groups: dict[Hashable, list[T]] = {}

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add(self, job: T) -> None:
        self._groups.setdefault(job.batch_key, []).append(job)

    def remove(self, job: T) -> None:
        self._groups[job.batch_key].remove(job)
        if not self._groups[job.batch_key]:
            del self._groups[job.batch_key]

    def next_batch(self) -> list[T]:
        key = next(iter(self._groups))
        group = self._groups[key] = self._groups.pop(key)
        return group[: max(1, min(self._max_batch, self._max_call_area // group[0].area))]
