"""The estimate of the clean image, its decoder, and the places where previews wait."""

import asyncio
from dataclasses import replace

import diffusers
import pytest
import torch

from sdtriton.client import Preview
from sdtriton.client.fields import SCHEDULERS
from sdtriton.gateway.replicas.job import DispatchedJob
from sdtriton.gateway.replicas.updates import JobUpdates
from sdtriton.pipeline.request.task_rules import supported_inputs
from sdtriton.pipeline.sampling.clean_estimate import remove_noise
from sdtriton.pipeline.spec.manifest import HooksRecord, WeightsRecord
from sdtriton.runtime.state.shared_state import SharedState
from support.in_process import load_in_process
from support.pictures import make_mask, make_photo, psnr
from support.previews import draw_with_previews, fitted_decoder, reduced_like

PROMPT = "a red circle on a blue background"


@pytest.fixture(scope="module")
def decoder(demo):
    return fitted_decoder(demo)


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
def test_the_estimate_is_the_one_that_diffusers_makes(prediction_type):
    scheduler = diffusers.DDIMScheduler(prediction_type=prediction_type, clip_sample=False)
    scheduler.set_timesteps(10)
    sample, prediction = torch.randn((2, 1, 4, 3, 3), generator=torch.manual_seed(0))
    expected = scheduler.step(prediction, 500, sample).pred_original_sample
    torch.testing.assert_close(remove_noise(sample, prediction, 500, scheduler), expected)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_halfway_it_shows_the_clean_picture_and_changes_nothing(demo, decoder, scheduler):
    request = {"seed": 1, "steps": 12, "scheduler": scheduler, "guidance_scale": 3}
    picture, [preview] = draw_with_previews(demo, decoder, 1, PROMPT, **request)
    assert (picture == demo.draw(PROMPT, **request)).all()
    assert psnr(preview, reduced_like(picture, preview)) > 16


def test_a_transformers_previews_show_its_picture():
    pipeline = load_in_process("demo-transformer")
    picture, [preview] = draw_with_previews(pipeline, fitted_decoder(pipeline), 1, PROMPT, seed=1, steps=8)
    assert psnr(preview, reduced_like(picture, preview)) > 16


def test_it_shows_the_photo_outside_a_mask_and_no_padding(demo, decoder):
    photo = make_photo(76, 52)
    request = {"init_image": photo, "mask_image": make_mask(76, 52), "seed": 1, "steps": 4, "scheduler": "euler"}
    _, previews = draw_with_previews(demo, decoder, 100, PROMPT, **request)
    assert [preview.shape for preview in previews] == [(13, 19, 3)] * 4
    assert psnr(previews[0][-2:], previews[-1][-2:]) > 40


def test_a_pipeline_that_sends_none_says_why(demo):
    assert demo.job(previews=2).warnings == ["previews has no effect until the pipeline is exported again"]
    fitted = replace(demo.manifest, preview_decoder=WeightsRecord("", "fp32", {}))
    assert "previews" in supported_inputs(replace(fitted, hooks=HooksRecord("", ["before"], 1, 1)))
    hooked = replace(demo, manifest=replace(fitted, hooks=HooksRecord("", ["after"], 1, 1)))
    job = hooked.job(previews=2)
    assert not job.params.previews and "after hook" in job.warnings[0]


def test_the_shared_state_keeps_the_newest_and_only_for_an_open_stream(tmp_path):
    table = SharedState(tmp_path).previews
    table.open("open")
    for step in range(1, 6):
        for channel in ("open", "closed"):
            table.put(channel, Preview(b"file", step, 9))
    assert [table.take("open").step for _ in range(2)] == [3, 4]
    table.close("open")
    assert table.take("open") is table.take("closed") is None


def test_the_gateway_keeps_each_images_newest_and_all_else():
    async def read():
        updates = JobUpdates()
        updates.put_preview(1, "other")
        for step in range(6):
            updates.put_preview(0, step)
        updates.put("image")
        return [await updates.get() for _ in range(5)]

    assert asyncio.run(read()) == ["other", 3, 4, 5, "image"]


def test_a_job_that_is_sent_again_repeats_none():
    previews = []
    job = DispatchedJob("sd", {}, None, on_preview=previews.append)
    for step in (2, 4, 2, 4, 6):
        job.pass_on_preview(Preview(b"", step, 8))
    assert [preview.step for preview in previews] == [2, 4, 6]
