"""Every request that validation admits, and every batch of them, fits a profile of each graph that it needs."""

import math
from dataclasses import replace

import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sdtriton.client import InvalidRequestError
from sdtriton.export.memory.profiles import plan_profiles
from sdtriton.export.targets.cuda.builder import input_ranges
from sdtriton.model_repository.configs import graph_config
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.generation import generate
from sdtriton.pipeline.request.sizes import choose_size
from sdtriton.pipeline.spec.capacity import max_images_per_call
from sdtriton.pipeline.spec.graph_inputs import output_shapes, shape_of
from sdtriton.pipeline.spec.manifest import Limits
from sdtriton.pipeline.spec.profiles import Shape
from support.pictures import make_photo

NATIVE_SIZES = st.sampled_from([(64, 64), (512, 512), (768, 768), (1024, 1024), (512, 768)])


def variant(demo, native, limits):
    architecture = replace(demo.manifest.architecture, native_width=native[0], native_height=native[1])
    profiles = plan_profiles(architecture, limits)
    return replace(demo.manifest, architecture=architecture, limits=limits, profiles=profiles)


def limits_up_to(side, tiles=(None,)):
    return st.builds(Limits, st.integers(1, side), st.integers(1, side), st.integers(1, 64), st.sampled_from(tiles))


@st.composite
def sizes_within(draw, limits):
    """Mostly at the edge of the pixel budget, where a profile would fall short."""
    first = draw(st.integers(1, min(limits.max_side, limits.max_area)) | st.just(math.isqrt(limits.max_area)))
    most = min(limits.max_side, limits.max_area // first)
    return tuple(draw(st.permutations([first, draw(st.just(most) | st.integers(1, most))])))


def assert_fits(manifest, graph, shapes):
    """Judged as TensorRT would: by the ranges that the builder is given."""
    assert any(
        all(
            a <= b <= c
            for name, (low, _, high) in ranges.items()
            for a, b, c in zip(low, shapes[name], high, strict=True)
        )
        for ranges in input_ranges(graph, manifest)
    ), (graph, shapes)


class ShapeChecker:
    """An engine that computes nothing. A denoiser's call must also fit with as many others as may share it."""

    def __init__(self, graph, manifest, pictures):
        self.graph, self.manifest, self.pictures, self.calls = graph, manifest, pictures, 0

    def run(self, inputs, outputs=("output",)):
        architecture, self.calls = self.manifest.architecture, self.calls + 1
        for pictures in (1, self.pictures if self.graph in architecture.denoisers else 1):
            assert_fits(
                self.manifest,
                self.graph,
                {name: (pictures * len(each), *each.shape[1:]) for name, each in inputs.items()},
            )
        shapes = output_shapes(self.graph, shape_of(self.graph, inputs, architecture), architecture)
        return {name: torch.zeros(shapes[name]) for name in outputs}


@settings(max_examples=40)
@given(data=st.data(), native=NATIVE_SIZES, limits=limits_up_to(200, tiles=(None, 64, 160)))
def test_the_tensors_of_real_jobs_fit_in_any_batch(demo, data, native, limits):
    manifest = variant(demo, native, limits)
    width, height = data.draw(sizes_within(limits))
    job = replace(demo, manifest=manifest).job(
        "red " * data.draw(st.sampled_from([0, 75, 76, 600, 601, 1500])),
        guidance_scale=data.draw(st.sampled_from([1.0, 7.5])),
        **{"init_image": make_photo(9, 9), "strength": 1, "steps": 2, "cache_interval": 2, "scheduler": "euler"},
        **{"width": width, "height": height},
    )
    pictures = max_images_per_call(manifest, "unet", job.params.padded_size, job.text_chunks, on_gpu=True)
    engines = {graph: ShapeChecker(graph, manifest, pictures) for graph in manifest.profiles}
    generate(job, manifest, engines, Device())
    assert engines["unet"].calls and engines["vae_decoder"].calls


@settings(max_examples=150)
@given(data=st.data(), native=NATIVE_SIZES, limits=limits_up_to(4096))
def test_every_size_fits_up_to_the_largest_budget(demo, data, native, limits):
    manifest = variant(demo, native, limits)
    photo = data.draw(st.none() | st.tuples(st.integers(1, 20_000), st.integers(1, 5000)))
    asked = [data.draw(st.sampled_from([side, side, None])) for side in data.draw(sizes_within(limits))]
    try:
        size = manifest.architecture.padded(choose_size(*asked, photo, native, limits)[0])
    except InvalidRequestError:
        assume(False)
    rows, latents = 2 * max_images_per_call(manifest, "unet", size, 8, True), (4, size[1] // 8, size[0] // 8)
    assert 2 <= rows <= 2 * limits.max_batch
    assert_fits(manifest, "unet", {"sample": (rows, *latents), "timestep": (rows, 1), "text": (rows, 616, 32)})
    assert_fits(manifest, "vae_decoder", {"latents": (1, *latents)})
    assert_fits(manifest, "vae_encoder", {"pixels": (1, 3, size[1], size[0])})
    for profiles in manifest.profiles.values():
        assert len(profiles) <= 3 and all(profile.takes(profile.opt_shape) for profile in profiles)


def test_one_picture_and_a_full_batch_each_go_to_a_profile_that_is_tuned_for_them(demo):
    manifest = variant(demo, (512, 512), Limits(1024, 1024, 4))
    for shape in (Shape(2, 64, 64, 1), Shape(8, 64, 64, 1)):
        assert next(profile for profile in manifest.profiles["unet"] if profile.takes(shape)).opt_shape == shape
    assert graph_config("unet", manifest).max_batch_size == 8


def test_on_a_cpu_large_pictures_make_smaller_batches_but_always_run(demo):
    manifest = variant(demo, (512, 512), Limits(1024, 1024, 4))
    capacities = [max_images_per_call(manifest, "unet", (side, side), 1, False) for side in (64, 512, 720, 1032)]
    assert capacities == [4, 4, 2, 1]


def test_tiles_bound_the_vaes_profile(demo):
    profiles = variant(demo, (512, 512), Limits(2048, 2048, 4, vae_tile=512)).profiles
    assert [profile.max_shape for profile in profiles["vae_decoder"]] == [Shape(1, 64, 64, 1)]
    assert profiles["vae_encoder"] == profiles["vae_decoder"]
