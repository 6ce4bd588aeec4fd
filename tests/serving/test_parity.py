"""Same seed, same picture: within 2/255 of diffusers, whatever else is being served."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from sdtriton.client.fields import SCHEDULERS
from support.pictures import TOLERANCE, difference, make_mask, make_photo

PROMPT = "a red circle on a blue background"
TASKS = ("text", "photo 0.7", "photo 0.9", "mask 0.7", "mask 0.9", "mask")


def request_for(task, size, **settings):
    kind, _, strength = task.partition(" ")
    if kind == "text":
        return {"width": size[0], "height": size[1], **settings}
    return {
        "init_image": make_photo(*size),
        **({"mask_image": make_mask(*size)} if kind == "mask" else {}),
        **({"strength": float(strength)} if strength else {}),
        **settings,
    }


@pytest.fixture(params=["demo", "tiny"])
def pair(request, client, oracle, tiny_client, tiny_oracle):
    return (tiny_client, tiny_oracle) if request.param == "tiny" else (client, oracle)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_each_task_alone_and_among_other_requests(pair, scheduler):
    client, oracle = pair
    rng = random.Random(scheduler)
    # Ten steps: FP32's 0.7 and 0.9 would each lose one.
    requests = [
        request_for(task, rng.choice([(64, 64), (88, 56)]), steps=10, seed=rng.randrange(2**53), scheduler=scheduler)
        for task in TASKS
    ]
    others = [
        request_for(
            rng.choice(TASKS),
            rng.choice([(64, 64), (88, 56), (40, 72)]),
            steps=rng.randint(3, 25),
            scheduler=rng.choice(SCHEDULERS),
            guidance_scale=rng.choice([1, 4, 9]),
        )
        for _ in requests
    ]
    alone = [client.generate(PROMPT, **request).image for request in requests]
    with ThreadPoolExecutor(2 * len(requests)) as pool:
        pending = [
            (pool.submit(client.generate, "a green square", **other), pool.submit(client.generate, PROMPT, **request))
            for other, request in zip(others, requests, strict=True)
        ]
    for task, request, first, (other, second) in zip(TASKS, requests, alone, pending, strict=True):
        expected = oracle.draw(PROMPT, **request)
        assert difference(first, expected) <= TOLERANCE, task
        assert difference(second.result().image, expected) <= TOLERANCE, task
        assert other.result().info["prompt"] == "a green square"


def test_the_comparison_can_tell_a_wrong_picture(pair):
    client, oracle = pair
    request = request_for("photo 0.7", (64, 64), steps=10, seed=1)
    expected = oracle.draw(PROMPT, **request)
    for change in ({"seed": 2}, {"strength": 0.69}, {"scheduler": "ddim"}, {"negative_prompt": "a white square"}):
        assert difference(client.generate(PROMPT, **{**request, **change}).image, expected) > TOLERANCE, change


def test_defaults(client, oracle):
    assert difference(client.generate(PROMPT, seed=5).image, oracle.draw(PROMPT, seed=5)) <= TOLERANCE
    request = {"seed": 5, "init_image": make_photo(64, 64)}
    assert difference(client.generate(PROMPT, **request).image, oracle.draw(PROMPT, **request)) <= TOLERANCE


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [
        ("", {}),
        (PROMPT, {"negative_prompt": "a yellow triangle"}),
        (PROMPT, {"guidance_scale": 1.0}),
        (PROMPT, {"guidance_scale": 0.0}),
        (PROMPT, {"guidance_scale": 2.3}),
        ("  A RED\tCafé, 赤い丸 🙂 &amp; <|endoftext|> it's\n", {}),
        (PROMPT, {"seed": 3088633670041979}),
        (PROMPT, {"seed": 2**63 - 1}),
        (PROMPT, {"steps": 1}),
    ],
)
def test_settings(pair, prompt, settings):
    client, oracle = pair
    request = {"seed": 0, "steps": 4, "width": 64, "height": 48, **settings}
    result = client.generate(prompt, **request)
    assert difference(result.image, oracle.draw(prompt, **request)) <= TOLERANCE
    assert request.items() <= result.info.items()


def test_latent_sides_that_do_not_halve_evenly(tiny_client, tiny_oracle):
    request = {"seed": 1, "steps": 2, "width": 560, "height": 704}
    assert difference(tiny_client.generate(PROMPT, **request).image, tiny_oracle.draw(PROMPT, **request)) <= TOLERANCE


def test_odd_sides_repeat_their_edges_and_are_cropped(pair):
    client, oracle = pair
    photo = make_photo(61, 43)
    padded = Image.fromarray(np.pad(photo, ((0, 5), (0, 3), (0, 0)), mode="edge"))
    expected = oracle.draw(PROMPT, init_image=padded, seed=1, steps=5).crop((0, 0, 61, 43))
    assert difference(client.generate(PROMPT, init_image=photo, seed=1, steps=5).image, expected) <= TOLERANCE


def test_long_prompts_are_encoded_in_chunks(tiny_client, tiny_oracle):
    prompt, request = "red " * 80 + "square", {"seed": 1, "steps": 3, "width": 64, "height": 64}
    expected = tiny_oracle.draw(
        None,
        prompt_embeds=tiny_oracle.encode_in_chunks(prompt, 2),
        negative_prompt_embeds=tiny_oracle.encode_in_chunks("blue", 2),
        **request,
    )
    result = tiny_client.generate(prompt, negative_prompt="blue", **request)
    assert difference(result.image, expected) <= TOLERANCE
    assert result.info["warnings"] == []


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_every_start_step(tiny_client, tiny_oracle, scheduler):
    for steps_run in range(1, 6):
        task = "mask" if steps_run % 2 else "photo"
        request = request_for(f"{task} {steps_run / 5}", (32, 32), steps=5, seed=1, scheduler=scheduler)
        picture = tiny_client.generate(PROMPT, **request).image
        assert difference(picture, tiny_oracle.draw(PROMPT, **request)) <= TOLERANCE, steps_run


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_at_least_one_step_runs(tiny_client, tiny_oracle, scheduler):
    request = request_for("photo 0.8", (32, 32), steps=1, seed=1, scheduler=scheduler)
    expected = tiny_oracle.draw(PROMPT, **{**request, "strength": 1})
    assert difference(tiny_client.generate(PROMPT, **request).image, expected) <= TOLERANCE
