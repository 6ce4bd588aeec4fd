"""Every request that validation admits, and every batch of them, fits a profile of each graph that it needs."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sdtriton.client import InvalidRequestError
from sdtriton.export.configs import graph_config
from sdtriton.export.gpu.engines import input_ranges
from sdtriton.export.shapes import plan_profiles
from sdtriton.pipeline.batches import run_together, unet_capacity
from sdtriton.pipeline.images.pictures import to_vae_input
from sdtriton.pipeline.request.rows import check_row, make_job
from sdtriton.pipeline.request.sizes import choose_size, padded
from sdtriton.pipeline.sampling.sampler import Sampler
from sdtriton.pipeline.spec.manifest import Limits, Manifest
from sdtriton.pipeline.spec.profiles import Shape
from sdtriton.pipeline.text.prompts import PromptTokenizer
from sdtriton.runtime.scheduling.costs import Cost
from sdtriton.runtime.scheduling.policy import Lanes, Policy
from sdtriton.runtime.scheduling.tickets import Ticket
from sdtriton.runtime.worker.step_loop import Run

NATIVE_SIZES = st.sampled_from([(64, 64), (512, 512), (768, 768), (1024, 1024), (512, 768)])


@pytest.fixture(scope="module")
def demo(cuda_repository):
    return Manifest.read(cuda_repository, "sd")


@pytest.fixture(scope="module")
def tokenizer(cuda_repository, demo):
    return PromptTokenizer(cuda_repository / "sd_prepare", demo.architecture)


def variant(manifest, native, limits):
    architecture = replace(manifest.architecture, native_width=native[0], native_height=native[1])
    return replace(manifest, architecture=architecture, limits=limits, profiles=plan_profiles(architecture, limits))


def limits_up_to(side):
    return st.builds(Limits, st.integers(1, side), st.integers(1, side), st.integers(1, 64))


@st.composite
def sizes_within(draw, limits):
    """Mostly at the edge of the pixel budget, where a profile would fall short."""
    first = draw(st.integers(1, min(limits.max_side, limits.max_area)) | st.just(math.isqrt(limits.max_area)))
    most = min(limits.max_side, limits.max_area // first)
    return tuple(draw(st.permutations([first, draw(st.just(most) | st.integers(1, most))])))


def assert_fits(manifest, graph, shapes):
    """Judged as TensorRT and Triton would: by the ranges that the builder is given, and the config's batch size."""
    assert next(iter(shapes.values()))[0] <= graph_config(graph, manifest).max_batch_size
    assert any(
        all(
            a <= b <= c
            for name, (low, _, high) in ranges.items()
            for a, b, c in zip(low, shapes[name], high, strict=True)
        )
        for ranges in input_ranges(graph, manifest)
    ), (graph, shapes)


@given(data=st.data(), native=NATIVE_SIZES, limits=limits_up_to(300))
def test_the_tensors_of_real_jobs_fit_in_any_batch(demo, tokenizer, data, native, limits):
    manifest = variant(demo, native, limits)
    devices = data.draw(st.integers(1, 2))
    # A device on which every batch pays.
    policy = Policy({"unet": Cost([1, 0, 0, 0])}, Lanes(devices, devices))
    queue = [Ticket(0, 0, 5, 0, 60, None, 1, 1)]
    for _ in range(data.draw(st.integers(1, 3))):
        width, height = data.draw(sizes_within(limits))
        cells = {
            "prompt": b"red " * data.draw(st.sampled_from([0, 75, 76, 600, 2000])),
            "guidance_scale": data.draw(st.sampled_from([1.0, 7.5])),
            "width": width,
            "height": height,
        }
        job = make_job(check_row(cells, manifest), manifest, tokenizer)
        prompts, chunks, length = job.arrays["token_ids"].shape
        job.arrays["text"] = np.zeros((prompts, chunks * length, manifest.architecture.text_width), np.float32)
        copies = data.draw(st.sampled_from([1, 2, limits.max_batch + 1]))
        for _ in range(copies):
            sampler = Sampler(job, manifest)
            policy.add(Run(sampler, 0, unet_capacity(manifest, sampler.size, True)))
        for graph, name, shape in (
            ("text_encoder", "token_ids", (prompts * chunks, length)),
            ("vae_encoder", "pixels", to_vae_input(np.zeros((height, width, 3), np.uint8)).shape),
            ("vae_decoder", "latents", sampler.vae_input().shape),
        ):
            # Alone, and as the dynamic batcher may merge it.
            for rows in (shape[0], graph_config(graph, manifest).max_batch_size):
                assert_fits(manifest, graph, {name: (rows, *shape[1:])})

    def unet(inputs):
        assert_fits(manifest, "unet", {name: array.shape for name, array in inputs.items()})
        return {"output": inputs["sample"]}

    while batch := policy.take_batch(queue, 0):
        run_together(unet, [run.sampler.unet_inputs() for run in batch])
        policy.end_call(batch)
        for run in batch:
            policy.remove(run)


@settings(max_examples=1000)
@given(data=st.data(), native=NATIVE_SIZES, limits=limits_up_to(4096))
def test_every_size_fits_up_to_the_largest_budget(demo, data, native, limits):
    manifest = variant(demo, native, limits)
    photo = data.draw(st.none() | st.tuples(st.integers(1, 20_000), st.integers(1, 5000)))
    asked = [data.draw(st.sampled_from([side, side, None])) for side in data.draw(sizes_within(limits))]
    try:
        size = padded(choose_size(*asked, photo, native, limits)[0])
    except InvalidRequestError:
        assume(False)
    rows, latents = 2 * unet_capacity(manifest, size, True), (4, size[1] // 8, size[0] // 8)
    assert 2 <= rows <= 2 * limits.max_batch
    assert_fits(manifest, "unet", {"sample": (rows, *latents), "timestep": (rows, 1), "text": (rows, 616, 32)})
    rows = graph_config("vae_decoder", manifest).max_batch_size
    assert_fits(manifest, "vae_decoder", {"latents": (rows, *latents)})
    assert_fits(manifest, "vae_encoder", {"pixels": (rows, 3, size[1], size[0])})
    for profiles in manifest.profiles.values():
        assert len(profiles) <= 3 and all(profile.takes(profile.usual) for profile in profiles)


def test_sd_15s_profiles_are_tuned_at_common_sizes_and_stay_small(demo):
    manifest = variant(demo, (512, 512), Limits(1024, 1024, 4))
    batches, wide, tall = manifest.profiles["unet"]
    assert (batches.usual, wide.usual, tall.usual) == (Shape(2, 64, 64, 1), Shape(2, 64, 97, 1), Shape(2, 97, 64, 1))
    assert [unet_capacity(manifest, size, True) for size in ((512, 512), (568, 712), (568, 848))] == [4, 4, 1]
    for rows, height, width, _ in (profile.largest for profile in (batches, wide, tall)):
        assert rows // 2 * height * width * 64 <= 2.25 * manifest.limits.max_area


def test_on_a_cpu_large_pictures_make_smaller_batches_but_always_run(demo):
    manifest = variant(demo, (512, 512), Limits(1024, 1024, 4))
    assert [unet_capacity(manifest, (side, side), False) for side in (64, 512, 720, 1032)] == [4, 4, 2, 1]


def test_tiles_bound_the_vaes_profile(demo):
    profiles = variant(demo, (512, 512), Limits(2048, 2048, 4, vae_tile=512)).profiles
    assert [profile.largest for profile in profiles["vae_decoder"]] == [Shape(1, 64, 64, 1)]
    assert profiles["vae_encoder"] == profiles["vae_decoder"]
