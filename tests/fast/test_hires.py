"""Large images in two passes."""

from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from sdtriton.client import InvalidRequestError
from sdtriton.export.demo.reading import see
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.images.enlarging import enlarge_pixels
from sdtriton.pipeline.images.pixels import from_vae_output, to_vae_input, upload_padded
from sdtriton.pipeline.request.hires import passes_of
from sdtriton.pipeline.sampling.sampler import make_samplers
from sdtriton.runtime.scheduling.work_estimate import count_steps
from support.pictures import TOLERANCE, difference, make_photo

PROMPT = "a red circle on a blue background"
LARGE = {"width": 128, "height": 128, "hires": 1}


@pytest.mark.parametrize("scheduler", ["default", "euler_a"])
def test_it_is_diffusers_text_to_image_and_then_image_to_image(demo, oracle, scheduler):
    request = {"seed": 2, "steps": 6, "scheduler": scheduler}
    enlarged = oracle.draw(PROMPT, **request).resize((128, 128), Image.Resampling.LANCZOS)
    expected = oracle.draw(PROMPT, init_image=enlarged, strength=0.5, **request)
    assert difference(demo.draw(PROMPT, **request, **LARGE), expected) <= TOLERANCE


def test_the_latent_upscaler_is_bilinear(demo, oracle):
    latents = oracle.pipeline(
        PROMPT, num_inference_steps=4, generator=torch.manual_seed(2), output_type="latent"
    ).images
    latents = torch.nn.functional.interpolate(latents, (16, 16), mode="bilinear")[..., 2:-2, :]
    refine = diffusers.StableDiffusionImg2ImgPipeline(**oracle.pipeline.components, requires_safety_checker=False)
    expected = refine(PROMPT, latents, 0.75, 4, generator=torch.manual_seed(2)).images[0]
    second_pass = {"hires_upscaler": "latent", "hires_strength": 0.75, "first_pass_width": 64, "first_pass_height": 64}
    picture = demo.draw(PROMPT, seed=2, steps=4, hires=1, width=128, height=96, **second_pass)
    assert difference(picture, expected) <= TOLERANCE


def test_pixels_are_enlarged_as_pillow_does_at_any_size(demo):
    params = demo.job(hires=1, width=131, height=77, first_pass_width=45, first_pass_height=37).params
    (first, second), photo = passes_of(params, demo.manifest), make_photo(45, 37)
    pixels = to_vae_input(upload_padded(np.asarray(photo), first.padded_size, Device()))
    enlarged = enlarge_pixels(pixels, first, second, Device())
    assert enlarged.shape[2:] == (80, 136)
    assert (
        difference(from_vae_output(enlarged, (131, 77)), ImageOps.fit(photo, (131, 77), Image.Resampling.LANCZOS)) <= 2
    )


@pytest.mark.parametrize(
    ("request_", "first_size"),
    [
        ({"width": 256, "height": 128}, (88, 48)),
        ({"width": 4, "height": 512, "first_pass_height": 16}, (1, 16)),
        ({"width": 96, "height": 64, "first_pass_width": 48}, (48, 32)),
        ({"first_pass_width": 64, "first_pass_height": 64}, (64, 64)),
    ],
)
def test_the_first_pass_has_the_native_area_unless_told(demo, request_, first_size):
    manifest = replace(demo.manifest, limits=replace(demo.manifest.limits, max_width=256, max_height=256))
    params = replace(demo, manifest=manifest).job(hires=1, **request_).params
    assert passes_of(params, manifest)[0].size == first_size


@pytest.mark.parametrize("scheduler", ["default", "heun", "lcm"])
@pytest.mark.parametrize("strength", [0.001, 0.3, 0.7, 1])
@pytest.mark.parametrize("steps", [1, 7, 500])
def test_the_second_pass_runs_the_steps_that_it_reports(demo, scheduler, strength, steps):
    request = {**LARGE, "seed": 1, "scheduler": scheduler, "hires_strength": strength}
    params = demo.job(hires_steps=steps, **request).params
    second = passes_of(params, demo.manifest)[1]
    assert second.steps_run == params.hires_steps <= steps
    assert params.hires_steps == steps or steps > 50 * strength
    assert count_steps(params, demo.manifest) == sum(
        len(each.calls) for each in make_samplers(params, demo.manifest, Device())
    )
    assert demo.job(hires_steps=params.hires_steps, **request).params == params


def test_the_second_pass_has_the_prompt_that_editing_ended_with(demo):
    request = {**LARGE, "seed": 1, "steps": 4, "hires_strength": 1, "prompt_syntax": "a1111", "scheduler": "euler"}
    assert see(Image.fromarray(demo.draw("a [red:green:2] circle on a blue background", **request)))[0] == "green"


@pytest.mark.parametrize(
    ("request_", "warning"),
    [
        ({"hires": 1, "width": 96}, "hires has no effect at a size that the model draws well in one pass"),
        ({**LARGE, "init_image": make_photo(8, 8)}, "hires has no effect with an init_image"),
        ({**LARGE, "hires": 0, "hires_steps": 3}, "hires_steps has no effect unless hires is 1"),
    ],
)
def test_one_pass_says_why(demo, request_, warning):
    job = demo.job(**request_)
    assert not job.params.hires and job.warnings == [warning]


def test_a_pipelines_default_applies_only_to_large_images(demo):
    pipeline = replace(demo, manifest=replace(demo.manifest, defaults=replace(demo.manifest.defaults, hires=1)))
    assert pipeline.job(width=128, height=128).params.hires
    assert not pipeline.job(width=128, height=128, hires=0).params.hires
    assert not pipeline.job().params.hires and not pipeline.job().warnings


@pytest.mark.parametrize(
    "wrong", [{"first_pass_width": 129}, {"first_pass_height": 0}, {"hires_strength": 0}, {"hires_upscaler": "esrgan"}]
)
def test_an_error_names_its_input(demo, wrong):
    with pytest.raises(InvalidRequestError, match=f"^{next(iter(wrong))} must be"):
        demo.job(**LARGE, **wrong)
