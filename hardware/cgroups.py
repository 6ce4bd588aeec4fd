"""The cores and memory that this process may use. In a container that is often far less than it can see."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")


def usable_cores(cgroup: Path = _ROOT) -> int:
    quotas = [*_read(cgroup, "cpu.max"), *_read(cgroup, "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")]
    return min([len(os.sched_getaffinity(0)), *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def usable_memory(cgroup: Path = _ROOT) -> int:
    limits = [*_read(cgroup, "memory.max"), *_read(cgroup, "memory/memory.limit_in_bytes")]
    return min([physical_memory(), *(limit for (limit,) in limits)])


def free_memory(cgroup: Path = _ROOT) -> int:
    """Returns the bytes that this process could still take. Files that the kernel has cached count as free."""
    import psutil

    used = 0
    for path in (cgroup / _own_group().lstrip("/"), cgroup, cgroup / "memory"):
        with suppress(OSError):
            counts = re.findall(
                r"^(?:anon|shmem|total_rss|total_shmem) (\d+)", (path / "memory.stat").read_text(), re.M
            )
            used = sum(map(int, counts))
            break
    return min(psutil.virtual_memory().available, usable_memory(cgroup) - used)


def throttled_seconds(cgroup: Path = _ROOT) -> float:
    """How long a CPU limit has held this process's group back, in all."""
    for path in (cgroup / _own_group().lstrip("/") / "cpu.stat", cgroup / "cpu.stat", cgroup / "cpu/cpu.stat"):
        with suppress(OSError):
            if match := re.search(r"^throttled_(usec|time) (\d+)", path.read_text(), re.MULTILINE):
                return int(match[2]) / {"usec": 1e6, "time": 1e9}[match[1]]
    return 0


def _read(root: Path, *files: str) -> Iterator[list[int]]:
    """Yields the numbers in these files, for this process's group and each above it that sets them."""
    own = Path(_own_group().lstrip("/"))
    for group in (own, *own.parents):
        try:
            yield [int(word) for file in files for word in (root / group / file).read_text().split()]
        except (OSError, ValueError):
            continue


def _own_group() -> str:
    """Returns this process's cgroup. A container sees its group as the root, and a systemd service does not."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return ""
    return next((line.removeprefix("0::") for line in lines if line.startswith("0::")), "")
