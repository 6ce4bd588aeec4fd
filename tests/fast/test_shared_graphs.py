"""Pipelines that have the same graph: one engine for both, and the memory that is counted for them."""

import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sdtriton.export.memory.budget import budget_of
from sdtriton.export.memory.planning import plan_export
from sdtriton.export.models.describe import describe_pipeline
from sdtriton.export.settings import ExportSettings
from sdtriton.export.sources import open_without_weights
from sdtriton.export.targets import cuda
from sdtriton.hardware.errors import HardwareError
from sdtriton.model_repository.manifest_file import write_manifest
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.engines.shared_engines import SharedEngine
from sdtriton.pipeline.spec.manifest import GraphRecord, MemoryRecord, PlanRecord
from sdtriton.pipeline.spec.profiles import Profile, Shape
from sdtriton.pipeline.spec.sharing import added_bytes
from sdtriton.supervisor import memory
from sdtriton.supervisor.placement import Placement
from sdtriton.supervisor.served_models import ServedPipeline
from support.true_models import copy_configs

GB = 10**9


def built(demo, name, own=(), scratch=2, side=8):
    """A pipeline of 8 GB and its scratch, with five plans of 1 GB. The graphs in `own` are no other pipeline's."""
    prints = {graph: name if graph in own else "common" for graph in demo.manifest.architecture.graphs}
    return replace(
        demo.manifest,
        name=name,
        graphs={graph: GraphRecord(each, 0, {}, "fp16", "tensorrt") for graph, each in prints.items()},
        plans={graph: PlanRecord(each, "", "", GB, each, [GB], 0) for graph, each in prints.items()}
        | {"unet": PlanRecord(prints["unet"], "", "", GB, "", [scratch * GB], 0)},
        profiles={graph: [Profile(*[Shape(1, side, side, 1)] * 3)] for graph in prints},
        memory=MemoryRecord((8 + scratch) * GB, GB),
    )


def test_what_is_shared_counts_once(demo, monkeypatch):
    def added(second):
        return round(added_bytes([first, second], on_gpu=True)[1] / GB, 1)

    first, unets = built(demo, "a"), ("unet", "unet_cached")
    assert added(built(demo, "same")) == 0.1
    assert added(built(demo, "fine-tune", unets)) == 10 - 3 - 2
    assert added(built(demo, "more-scratch", unets, scratch=4)) == 12 - 3
    assert added(built(demo, "other-profiles", side=16)) == 10 - 2
    assert budget_of(24 * GB, "", "new", [first, built(demo, "b", unets)], True).others == {"a": 10 * GB, "b": 5 * GB}

    monkeypatch.setattr(memory.gpus, "find_gpus", lambda: SimpleNamespace(devices=[SimpleNamespace(memory=12 * GB)]))
    served = [ServedPipeline(each, Placement(("cuda:0",), "")) for each in (first, first, built(demo, "b", unets))]
    memory.require_gpu_memory(served[:2])
    with pytest.raises(HardwareError, match=r"b needs 5\.0 GB"):
        memory.require_gpu_memory(served)


def test_a_second_export_of_a_model_takes_on_the_first_ones_memory_plan(test_data, tmp_path):
    source = open_without_weights(str(copy_configs(test_data, "sd15", tmp_path / "sd15"))).source
    settings = ExportSettings(cuda.TARGET, "tensorrt", "fp16", defer_build=True, gpu_bytes=8 * GB)
    first, manifest = plan_export(source, tmp_path, "sd", settings), describe_pipeline(source, "sd", settings)
    manifest.graphs.update(
        {graph: GraphRecord("", 0, {}, each, "tensorrt") for graph, each in first.setup.precisions.items()}
    )
    (tmp_path / "sd").mkdir()
    write_manifest(first.applied_to(manifest), tmp_path)

    second = plan_export(source, tmp_path, "styled", settings)
    assert second.fits and second.setup == first.setup and second.budget.shared_with == "sd"
    assert not plan_export(replace(source, label="another"), tmp_path, "styled", settings).fits
    assert not plan_export(source, tmp_path, "styled", replace(settings, max_size=(512, 512))).fits


def test_pipelines_take_turns_at_an_engine_that_is_not_thread_safe():
    def run(inputs, outputs):
        assert busy.acquire(blocking=False)
        callers.append(inputs)
        time.sleep(0.002)
        busy.release()

    device, busy, callers = Device(), threading.Lock(), []
    engines = [SharedEngine(SimpleNamespace(run=run), device, is_thread_safe=False) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda number: [engines[number].run(number) for _ in range(100)], range(2)))
    assert callers not in (sorted(callers), sorted(callers, reverse=True))


def test_a_larger_scratch_buffer_leaves_the_old_one_to_its_engines_and_goes_with_its_own():
    device = Device()
    small, large = device.scratch(10), device.scratch(20)
    device.drop_unused_scratch()
    assert len(small) == 10 and device.scratch(5) is large
    freed = weakref.ref(large)
    del large
    device.drop_unused_scratch()
    assert freed() is None
