"""`guidance_cutoff`, `cache_interval` and the cache of prompts."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from sdtriton.client import InvalidRequestError
from support.engines import calls_by_rows, graph_calls
from support.pictures import TOLERANCE, difference, make_photo

PROMPT = "a red circle on a blue background"
MASK = Image.linear_gradient("L").resize((72, 56)).point(lambda level: 255 * (level > 128))


def calls_during(server, work):
    """By graph and rows."""

    def count():
        graphs = ("unet", "unet_cached")
        return Counter({(g, rows): n for g in graphs for rows, n in calls_by_rows(server, f"sd_{g}").items()})

    before = count()
    work()
    return count() - before


@pytest.mark.parametrize(
    ("settings", "cutoff", "interval", "guided_calls"),
    [
        ({"scheduler": "euler", "steps": 10}, 0.5, 1, 5),
        ({"scheduler": "ddim", "steps": 10}, 1, 3, 10),
        ({"scheduler": "dpmpp_2m", "steps": 25}, 0.28, 2, 7),
        ({"scheduler": "euler_a", "steps": 7}, 0.01, 500, 1),
        ({"scheduler": "heun", "steps": 6}, 0.5, 3, 6),
        ({"steps": 9}, 0.5, 4, 6),
        ({"scheduler": "unipc", "steps": 12, "init_image": make_photo(72, 56), "strength": 0.75}, 0.5, 3, 5),
        ({"scheduler": "euler", "steps": 8, "init_image": make_photo(72, 56), "mask_image": MASK}, 0, 2, 0),
    ],
)
def test_a_picture_is_that_of_diffusers_with_the_same_work_left_out(
    client, oracle, settings, cutoff, interval, guided_calls
):
    result = client.generate(PROMPT, seed=3, guidance_cutoff=cutoff, cache_interval=interval, **settings)
    with oracle.shortcuts(guided_calls, interval):
        assert difference(result.image, oracle.draw(PROMPT, seed=3, **settings)) <= TOLERANCE
    assert difference(result.image, client.generate(PROMPT, seed=3, **settings).image) > TOLERANCE
    assert (result.info["guidance_cutoff"], result.info["cache_interval"]) == (cutoff, interval)


def test_four_levels_and_odd_sides_are_cut_in_the_same_place(tiny_client, tiny_oracle):
    settings = {"seed": 1, "steps": 5, "scheduler": "ddim", "width": 88, "height": 72}
    picture = tiny_client.generate(PROMPT, guidance_cutoff=0.6, cache_interval=2, **settings).image
    with tiny_oracle.shortcuts(3, 2):
        assert difference(picture, tiny_oracle.draw(PROMPT, **settings)) <= TOLERANCE


def test_the_work_is_really_left_out(server, client):
    def draw():
        client.generate(PROMPT, scheduler="euler", steps=10, guidance_cutoff=0.5, cache_interval=3)

    assert calls_during(server, draw) == {("unet", 2): 2, ("unet", 1): 2, ("unet_cached", 2): 3, ("unet_cached", 1): 3}


def test_requests_with_different_shortcuts_share_calls_and_keep_their_pictures(server, client):
    def draw(seed):
        shortcuts = {"guidance_cutoff": (1, 0.5, 0.1)[seed % 3], "cache_interval": 1 + seed % 4}
        return client.generate(PROMPT, seed=seed, steps=60, width=32, height=32, **shortcuts).image

    pictures = []
    with ThreadPoolExecutor(24) as pool:
        calls = calls_during(server, lambda: pictures.extend(pool.map(draw, range(24))))
    # Only a guided picture beside an unguided one makes seven or five rows, with at most four pictures a call.
    assert calls["unet", 5] + calls["unet", 7] > 0
    assert all(difference(picture, draw(seed)) <= TOLERANCE for seed, picture in enumerate(pictures[:12]))


@pytest.mark.parametrize("wrong", [{"guidance_cutoff": 1.5}, {"guidance_cutoff": float("nan")}, {"cache_interval": 0}])
def test_a_wrong_shortcut_is_named(client, wrong):
    with pytest.raises(InvalidRequestError, match=f"{next(iter(wrong))} must be from"):
        client.generate(PROMPT, **wrong)


def test_a_prompt_is_encoded_once(server, client):
    def rows_encoded(prompt):
        before = sum(graph_calls(server, "sd_text_encoder"))
        picture = client.generate(prompt, negative_prompt="only said here", steps=2, seed=1).image
        return sum(graph_calls(server, "sd_text_encoder")) - before, picture

    (first, picture), (second, again), (third, _) = map(rows_encoded, ["a new circle"] * 2 + ["a newer square"])
    assert (first, second, third) == (2, 0, 1) and difference(picture, again) == 0
