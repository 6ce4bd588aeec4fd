"""Two families at once on real Triton: SDXL with every adapter, and the demo model with a safety checker."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import openai
import pytest
import torch
from PIL import Image

from sdtriton.client import Client, InvalidRequestError
from sdtriton.export.demo import MODEL_FOLDER
from support import engines, scripted_hooks
from support.cases import CONTROL, INIT_IMAGE, Prepared
from support.commands import ops, ops_in_process, serving
from support.engines import calls_by_rows, graph_calls
from support.families import add_safety_checker
from support.gateway import sdk
from support.load import load_of, start_job
from support.pictures import TOLERANCE, difference

pytestmark = pytest.mark.xdist_group("families")
FLAGGED, PASSED = "a red circle on a blue background", "a green square on a white background"
SETTINGS = {"seed": 1, "steps": 8}


@pytest.fixture(scope="module")
def sdxl(made_once):
    return Prepared("sdxl-adapted", made_once)


@pytest.fixture(scope="module")
def screened(oracle, tmp_path_factory):
    pipeline, folder = diffusers.DiffusionPipeline.from_pretrained(MODEL_FOLDER), tmp_path_factory.mktemp("screened")
    add_safety_checker(pipeline, oracle.draw(FLAGGED, **SETTINGS), oracle.draw(PASSED, **SETTINGS))
    shutil.copytree(MODEL_FOLDER, folder, dirs_exist_ok=True)
    for name in ("safety_checker", "feature_extractor"):
        getattr(pipeline, name).save_pretrained(folder / name)
    pipeline.save_config(folder)
    return folder


@pytest.fixture(scope="module")
def repository(sdxl, screened, demo_repository, tmp_path_factory):
    folder = shutil.copytree(demo_repository, tmp_path_factory.mktemp("families") / "models")
    ops("export", "--model", screened, "--hooks", scripted_hooks.__file__, "--target", "cpu", "--repository", folder)
    ops_in_process("export", "--model", screened, "--target", "cpu", "--name", "unhooked", "--repository", folder)
    ops("export", *sdxl.flags, "--target", "cpu", "--name", "xl", "--repository", folder)
    return folder


@pytest.fixture(scope="module")
def both(repository):
    with (
        serving(repository, env=engines.wrapped_by(engines.logged)) as running,
        Client(running.url("http")) as sd,
        Client(running.url("grpc"), "xl") as xl,
    ):
        yield running, sd, xl


def test_every_task_at_once_beside_a_long_prompt(both, sdxl):
    _, _, xl = both
    requests = sdxl.requests()
    with ThreadPoolExecutor(len(requests) + 1) as pool:
        long = pool.submit(xl.generate, sdxl.prompt + " red" * 90, **requests[0])
        results = list(pool.map(lambda request: xl.generate(sdxl.prompt, **request), requests))
    for request, result in zip(requests, results, strict=True):
        assert difference(result.image, sdxl.draw(**request)) <= TOLERANCE, request
    assert difference(long.result().image, results[0].image) > TOLERANCE


def test_only_a_request_with_a_control_image_runs_the_controlnet(both):
    server, sd, xl = both

    def calls(**settings):
        graphs = ("unet", "unet_cached", "unet_control", "unet_control_cached")
        before = [sum(calls_by_rows(server, f"xl_{graph}").values()) for graph in graphs]
        result = xl.generate("", steps=3, cache_interval=3, **settings)
        return result, [sum(calls_by_rows(server, f"xl_{g}").values()) - n for g, n in zip(graphs, before, strict=True)]

    result, counts = calls(control_image=CONTROL.resize((75, 50)))
    assert counts == [0, 0, 1, 2] and result.image.size == (75, 50) and result.info["control_scale"] == 1
    assert calls(control_image=CONTROL, control_scale=0)[1] == [1, 2, 0, 0]
    result, counts = calls(control_scale=0.5, image_guidance_scale=2)
    assert counts == [1, 2, 0, 0] and len(result.info["warnings"]) == 2
    with pytest.raises(InvalidRequestError, match="exported with --controlnet"):
        sd.generate("", control_image=CONTROL)


def test_the_safety_checker_flags_what_diffusers_flags(both, screened):
    _, sd, _ = both
    pipeline = diffusers.DiffusionPipeline.from_pretrained(screened)
    for prompt, is_flagged in ((FLAGGED, True), (PASSED, False)):
        expected = pipeline(prompt, num_inference_steps=8, generator=torch.Generator().manual_seed(1))
        result = sd.generate(prompt, **SETTINGS)
        assert result.info["flagged"] is is_flagged is bool(expected.nsfw_content_detected[0])
        assert difference(result.image, expected.images[0]) <= TOLERANCE
        assert np.asarray(result.image).any() != is_flagged
    assert sd.generate("", init_image=INIT_IMAGE.resize((256, 1)), strength=0).image.size == (256, 1)


def test_the_safety_checker_sees_the_picture_that_the_after_hook_leaves(both, oracle, tmp_path):
    _, sd, _ = both
    for drawn, left in ((FLAGGED, PASSED), (PASSED, FLAGGED)):
        oracle.draw(left, **SETTINGS).save(tmp_path / "left.png")
        code = f"result.image = Image.open({str(tmp_path / 'left.png')!r}); result.info['thumbnail'] = 1"
        result = sd.generate(drawn, extra={"after": code}, **SETTINGS)
        assert result.info["flagged"] is (left == FLAGGED)
        assert np.asarray(result.image).any() == ("thumbnail" in result.info) == (left == PASSED)


def test_the_safety_checker_sees_the_region_of_a_big_photo_close_up(both, oracle):
    _, sd, _ = both
    photo, mask = oracle.draw(PASSED, **SETTINGS).resize((1024, 1024)), Image.new("1", (1024, 1024))
    photo.paste(oracle.draw(FLAGGED, **SETTINGS))
    mask.putpixel((0, 0), 1)
    assert not sd.generate("", init_image=photo, restore_size=1, strength=0).info["flagged"]
    assert sd.generate("", init_image=photo, mask_image=mask, strength=0).info["flagged"]


def test_every_preview_is_screened(both):
    server, hooked, _ = both
    shown = {FLAGGED: [], PASSED: []}
    with Client(server.url("grpc"), "unhooked") as client:
        for prompt, previews in shown.items():
            checks = len(graph_calls(server, "unhooked_safety_checker"))
            result = client.generate(prompt, seed=1, steps=60, previews=2, on_preview=previews.append)
            assert result.info["flagged"] is (prompt == FLAGGED)
            # The final image is checked too.
            assert len(graph_calls(server, "unhooked_safety_checker")) - checks > max(1, len(previews))
    assert shown[PASSED] and not shown[FLAGGED]
    [warning] = hooked.generate(PASSED, on_preview=shown[FLAGGED].append, **SETTINGS).info["warnings"]
    assert "after hook" in warning and not shown[FLAGGED]


def test_two_passes_follow_the_control_image_in_both(both, sdxl):
    _, _, xl = both
    request = {"seed": 1, "steps": 4, "scheduler": "euler"}
    small = CONTROL.resize((32, 32), Image.Resampling.LANCZOS)
    large = small.resize((64, 64), Image.Resampling.NEAREST)
    first = sdxl.draw(control_image=large.resize((32, 32), Image.Resampling.LANCZOS), **request)
    enlarged = first.resize((64, 64), Image.Resampling.LANCZOS)
    expected = sdxl.draw(init_image=enlarged, control_image=large, strength=0.5, **request)
    result = xl.generate(sdxl.prompt, control_image=large, hires=1, first_pass_width=32, **request)
    assert difference(result.image, expected) <= TOLERANCE


@pytest.mark.parametrize("stream", [False, True])
def test_openais_callers_get_an_error_and_no_black_picture(both, stream):
    with sdk(both[0]) as openais, pytest.raises(openai.APIError) as refusal:
        list(openais.images.generate(prompt=FLAGGED, stream=stream, extra_body=SETTINGS))
    assert (refusal.value.code, refusal.value.type) == ("moderation_blocked", "image_generation_user_error")


@pytest.mark.slow
def test_the_safety_checker_can_be_turned_off(repository, screened, tmp_path):
    copy = shutil.copytree(repository, tmp_path / "models")
    progress = ops("export", "--model", screened, "--no-safety-checker", "--target", "cpu", "--repository", copy).stderr
    assert "pictures are not screened" in progress
    assert (repository / "sd_safety_checker").exists() and not (copy / "sd_safety_checker").exists()


def test_weights_in_a_prompt(both, oracle):
    _, sd, _ = both
    plain = sd.generate(PASSED, **SETTINGS).image
    assert difference(sd.generate(f"({PASSED}:1)", prompt_syntax="a1111", **SETTINGS).image, plain) <= 1
    weighted = sd.generate(PASSED.replace("green", "(green:0.4)"), prompt_syntax="a1111", **SETTINGS).image
    embeds = oracle.encode_in_chunks(PASSED, 1)
    scaled = embeds * torch.tensor([1, 1, 0.4] + [1] * 74)[:, None]
    expected = oracle.draw(None, prompt_embeds=scaled * embeds.mean() / scaled.mean(), **SETTINGS)
    assert difference(weighted, expected) <= TOLERANCE < difference(weighted, plain)
    with pytest.raises(InvalidRequestError, match="negative_prompt must have weights"):
        sd.generate("", negative_prompt="(a:1000)", prompt_syntax="a1111")


def test_each_pipelines_wait_counts_the_others_load(both):
    _, sd, xl = both
    for busy, other, name in ((xl, sd, "sd"), (sd, xl, "xl")):
        alone = other.generate("", steps=1).info["predicted_seconds"]
        with ThreadPoolExecutor(1) as pool:
            job = start_job(pool, busy, f"before-{name}", steps=200, width=96, height=96)
            backlog = load_of(other, name)["backlog_seconds"]
            predicted = other.generate("", steps=1, priority=9).info["predicted_seconds"]
            job.result()
        assert predicted > 3 * alone and predicted > backlog / 3 > alone


def test_status_names_the_family_and_the_adapters(both):
    text = ops("status", "--url", both[0].url("http")).stdout
    assert "SD 1.x, with a safety checker" in text and "SDXL, with no safety checker" in text
    assert "LoRA kohya.safetensors at 0.8" in text and "embedding my-style, ControlNet controlnet" in text
