"""Who is in the next call to the UNet. Plain code: no Triton, no torch, no clock."""

import math
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar


class Batchable(Protocol):
    @property
    def batch_key(self) -> Hashable: ...


T = TypeVar("T", bound=Batchable)


class Policy(Generic[T]):
    """Jobs that can share a call form a group. Groups take turns, a step each; within one, the oldest jobs run."""

    def __init__(self, capacity: Callable[[T], int], devices: int = 1) -> None:
        """`capacity` says how many jobs like the given one fit in a call."""
        self._capacity = capacity
        self._devices = devices
        # In the order of their turns.
        self._groups: dict[Hashable, list[T]] = {}
        self._running: set[T] = set()

    def add(self, job: T) -> None:
        self._groups.setdefault(job.batch_key, []).append(job)

    def take_batch(self) -> list[T]:
        """For a device that is free. Empty if every job is running; each runs until `end_step` is called for it."""
        # A device takes no more than its share, or one would batch while the others stood idle.
        share = math.ceil(sum(map(len, self._groups.values())) / self._devices)
        for key, group in self._groups.items():
            if waiting := [job for job in group if job not in self._running]:
                self._groups[key] = self._groups.pop(key)
                batch = waiting[: min(share, self._capacity(waiting[0]))]
                self._running.update(batch)
                return batch
        return []

    def end_step(self, job: T, leaves: bool) -> None:
        self._running.remove(job)
        if leaves:
            self._groups[job.batch_key].remove(job)
            if not self._groups[job.batch_key]:
                del self._groups[job.batch_key]
