import os

import pytest

from sdtriton.hardware import cgroups
from sdtriton.hardware.cgroups import throttled_seconds, usable_cores, usable_memory


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


def test_a_limit_on_a_group_above_this_one_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_own_group", lambda: "/system.slice/ops.service")
    (tmp_path / "system.slice/ops.service").mkdir(parents=True)
    (tmp_path / "system.slice/ops.service/memory.max").write_text("max\n")
    assert usable_memory(tmp_path) > 500_000_000
    (tmp_path / "system.slice/memory.max").write_text("500000000\n")
    assert usable_memory(tmp_path) == 500_000_000


@pytest.mark.parametrize(
    ("file", "text"),
    [("cpu.stat", "nr_throttled 9\nthrottled_usec 2500000\n"), ("cpu/cpu.stat", "throttled_time 2500000000\n")],
)
def test_time_held_back_by_a_cpu_limit(tmp_path, file, text):
    assert throttled_seconds(tmp_path) == 0
    (tmp_path / "cpu").mkdir()
    (tmp_path / file).write_text(text)
    assert throttled_seconds(tmp_path) == 2.5
