"""The memory plans of the true architectures, from their configs."""

from dataclasses import replace

import pytest

from sdtriton.export.memory.budget import MemoryBudget, budget_of, card_budget
from sdtriton.export.memory.gpu import scratch_bytes
from sdtriton.export.memory.planning import memory_plan_notes, plan_export
from sdtriton.export.memory.serving_setup import ServingSetup
from sdtriton.export.memory.summary import explain_choices, explain_shortfall, memory_plan_as_json
from sdtriton.export.settings import ExportSettings
from sdtriton.export.sources import open_without_weights
from sdtriton.export.targets import cuda
from sdtriton.pipeline.spec.capacity import max_images_per_call
from sdtriton.pipeline.spec.manifest import GraphRecord, Limits, MemoryRecord
from sdtriton.pipeline.spec.profiles import Profile, Shape
from sdtriton.supervisor import memory
from sdtriton.supervisor.placement import Placement
from sdtriton.supervisor.served_models import ServedPipeline
from support.true_models import copy_configs

GB = 10**9
PHOTOS = [(564, 705), (465, 710), (848, 484), (565, 848), (563, 788)]


@pytest.fixture(scope="module")
def plan_for(test_data, tmp_path_factory):
    folder, memory_plans = tmp_path_factory.mktemp("configs"), {}

    def get(model, gigabytes, **constraints):
        if model not in memory_plans:
            source = open_without_weights(str(copy_configs(test_data, model, folder / model))).source
            memory_plans[model] = plan_export(
                source, folder, "sd", ExportSettings(cuda.TARGET, "tensorrt", "fp16", defer_build=True)
            )
        return replace(
            memory_plans[model], budget=MemoryBudget(int(gigabytes * GB), "--gpu-memory", {})
        ).with_constraints(**constraints)

    return get


def in_fp32(memory_plan):
    return memory_plan.with_constraints(precisions=dict.fromkeys(memory_plan.constraints.precisions, "fp32"))


@pytest.mark.parametrize(("model", "gigabytes", "side"), [("sd15", 6, 512), ("sd21", 12, 768), ("sdxl-base", 16, 1024)])
def test_it_fits_a_small_card_with_every_graph_on_tensorrt(plan_for, model, gigabytes, side):
    memory_plan = plan_for(model, gigabytes)
    assert memory_plan.fits and memory_plan.gpu_bytes <= 0.95 * gigabytes * GB
    assert set(memory_plan.setup.engines.values()) == {"tensorrt"}
    assert memory_plan.setup.limits.max_width >= side <= memory_plan.setup.limits.vae_tile
    assert any("is tiled" in note for note in explain_choices(memory_plan))


# `Total Activation Memory` in TensorRT-RTX 1.7.1's log, in MB.
@pytest.mark.parametrize(
    ("model", "graph", "precision", "shape", "logged"),
    [
        ("sd15", "unet", "fp16", (8, 112, 112, 8), 1671),
        ("sd15", "unet", "fp16", (2, 128, 256, 8), 992),
        ("sd15", "unet", "fp16", (8, 32, 32, 8), 347),
        ("sdxl-base", "unet", "fp16", (8, 144, 144, 8), 3405),
        ("sdxl-base", "unet", "fp16", (2, 192, 384, 8), 2135),
        ("sd15", "vae_decoder", "fp16", (1, 64, 64, 1), 776),
        ("sd15", "vae_decoder", "fp16", (1, 128, 192, 1), 4639),
        ("sd15", "vae_encoder", "fp16", (1, 128, 192, 1), 3255),
        ("sdxl-base", "vae_decoder", "fp32", (1, 128, 128, 1), 3800),
        ("sdxl-base", "vae_decoder", "fp32", (1, 128, 192, 1), 7306),
        ("sdxl-base", "vae_encoder", "fp32", (1, 96, 96, 1), 1311),
    ],
)
def test_the_estimates_are_a_little_over_tensorrts_own(plan_for, model, graph, precision, shape, logged):
    setup = ServingSetup(Limits(1, 1, 1), {}, {graph: precision}, {graph: [Profile(*[Shape(*shape)] * 3)]})
    assert 1 <= scratch_bytes(plan_for(model, 24).sizes, setup, graph) / (logged * 1e6) <= 1.2


def test_a_large_gpu_gives_up_nothing_and_batches_ordinary_photos(plan_for, demo):
    memory_plan = plan_for("sd15", 24)
    assert memory_plan.setup.limits == Limits(1024, 1024, 4) and explain_choices(memory_plan) == []
    manifest = replace(demo.manifest, limits=memory_plan.setup.limits, profiles=memory_plan.setup.profiles)
    for photo in PHOTOS:
        assert max_images_per_call(manifest, "unet", manifest.architecture.padded(photo), 1, on_gpu=True) == 4


def test_pytorch_takes_the_vae_at_sizes_where_tensorrt_would_need_tens_of_gigabytes(plan_for):
    memory_plan = plan_for("sdxl-base", 80)
    assert (
        memory_plan.setup.torch_past_profiles == ("vae_encoder", "vae_decoder")
        and not memory_plan.setup.limits.vae_tile
    )
    assert memory_plan.gpu_bytes < 40 * GB


def test_a_plan_holds_for_any_smaller_budget_that_it_fits(plan_for):
    """So a pipeline that is added to the repository changes no other's plan."""
    for gigabytes in (4.5, 5, 6, 8, 12):
        memory_plan = plan_for("sd15", gigabytes)
        assert (
            memory_plan.fits and plan_for("sd15", (memory_plan.gpu_bytes + 10) / 0.95 / GB).setup == memory_plan.setup
        )


def test_attention_in_fp32_costs_size_or_moves_the_unet_to_pytorch(plan_for):
    large, small = (in_fp32(plan_for("sd15", gigabytes)) for gigabytes in (24, 12))
    assert large.setup.engines["unet"] == "tensorrt" and large.setup.limits.max_width == 512
    assert "With --engine torch it would be 1024x1024." in explain_choices(large)
    assert small.fits and (small.setup.engines["unet"], small.setup.engines["vae_decoder"]) == ("torch", "tensorrt")
    assert "leave out --engine for what does" in explain_shortfall(small.with_constraints(is_engine_fixed=True))


def test_a_flag_is_kept_or_refused_with_what_would_fit(plan_for):
    asked = {"max_size": (640, 904), "max_batch": 3, "vae_tile": 320}
    assert plan_for("sd15", 24, **asked).setup.limits == Limits(640, 904, 3, 320)
    for constraint, value in (("max_size", (4096, 4096)), ("max_batch", 64), ("vae_tile", 2048)):
        memory_plan = plan_for("sd15", 5, **{constraint: value})
        if memory_plan.fits:
            limits = memory_plan.setup.limits
            assert value in ((limits.max_width, limits.max_height), limits.max_batch, limits.vae_tile)
        else:
            assert f"leave out --{constraint.replace('_', '-')} for what does: up to" in explain_shortfall(memory_plan)
    assert not plan_for("sd15", 5, max_batch=64).fits
    assert "leave out --precision fp32" in explain_shortfall(in_fp32(plan_for("sd15", 5)))


def test_the_card_that_a_refusal_names_is_enough(plan_for, tmp_path):
    memory_plan = plan_for("sdxl-base", 6)
    (note,) = memory_plan_notes(memory_plan, tmp_path, "sd")
    assert not memory_plan_as_json(memory_plan, [note])["fits"]
    assert plan_for("sdxl-base", float(note.partition("it takes ")[2].split()[0])).fits


def test_a_graph_that_falls_back_is_counted_as_pytorchs(plan_for):
    memory_plan = plan_for("sd15", 6)
    fallen = memory_plan.with_constraints(on_torch=frozenset({"unet"}))
    assert fallen.fits and fallen.setup.engines == memory_plan.setup.engines | {"unet": "torch"}
    assert fallen.setup.profiles != memory_plan.setup.profiles


def test_it_says_when_a_reload_must_unload_first(plan_for, tmp_path):
    notes = [" ".join(memory_plan_notes(plan_for("sd15", gigabytes), tmp_path, "sd")) for gigabytes in (12, 24)]
    assert ["ops deploy unload --name sd" in each for each in notes] == [True, False]


def held(demo, name, gigabytes, budget):
    record = MemoryRecord(gigabytes * GB, GB, budget * GB, int(budget * GB * 0.95))
    graphs = dict.fromkeys(demo.manifest.architecture.graphs, GraphRecord(name, 0, {}, "fp16", "tensorrt"))
    return replace(demo.manifest, name=name, memory=record, graphs=graphs, profiles={"unet": []})


def test_other_pipelines_are_counted_but_not_the_one_that_is_replaced(demo, plan_for):
    pipelines = [held(demo, "sd", 9, 24), held(demo, "xl", 13, 24), replace(demo.manifest, name="on-cpu")]
    assert budget_of(24 * GB, "", "xl", pipelines, on_gpu=True).others == {"sd": 9 * GB}
    third = replace(plan_for("sd15", 24), budget=budget_of(24 * GB, "", "new", pipelines, on_gpu=True))
    assert not third.fits and "first export sd and xl again" in explain_shortfall(third)
    # One that came later, with more to spend, takes nothing from it.
    assert budget_of(6 * GB, "", "sd", [held(demo, "sd", 5, 6), pipelines[1]], on_gpu=True).available_bytes == 5 * GB


@pytest.mark.parametrize(
    ("earlier", "free", "budget"),
    [(None, 20, 20), (22, 21.5, 22), (22, 23, 22), (22, 14, 22), (22, 5, 14), (10, 23, 23), (40, 15, 24)],
    ids=["first", "a little less", "a little more", "served", "others came", "others left", "from a larger card"],
)
def test_the_budget_is_the_free_memory_but_for_what_the_repository_holds(demo, earlier, free, budget):
    pipelines = [held(demo, "sd", 9, earlier)] if earlier else []
    assert card_budget(24 * GB, int(free * GB), "sd", pipelines).total == budget * GB


def test_a_cpu_tiles_only_where_its_memory_is_too_small(plan_for, demo, monkeypatch):
    memory_plans = [
        replace(in_fp32(plan_for("sd15", gigabytes, engine="auto")), on_gpu=False) for gigabytes in (16, 11)
    ]
    assert [memory_plan.setup.limits for memory_plan in memory_plans] == [
        Limits(1024, 1024, 4),
        Limits(1024, 1024, 4, 608),
    ]

    # The first, served on the second's machine.
    graphs = {"unet": GraphRecord("", 0, {"weights": {"size": 5_500_000_000}}, "fp32", "onnxruntime")}
    manifest = replace(
        demo.manifest,
        architecture=memory_plans[0].sizes.architecture,
        limits=memory_plans[0].setup.limits,
        graphs=graphs,
    )
    for gigabytes, memory_plan in zip((16, 11), memory_plans, strict=True):
        monkeypatch.setattr(memory, "usable_memory", lambda gigabytes=gigabytes: gigabytes * GB)
        served = memory.fit_host_memory(ServedPipeline(manifest, Placement(("cpu",), "")), print)
        assert served.as_served.limits == memory_plan.setup.limits and served.manifest == manifest
