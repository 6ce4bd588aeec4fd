from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from sdtriton.client import Client
from support import engines
from support.commands import serving
from support.engines import calls_by_rows, graph_calls
from support.load import start_job
from support.pictures import TOLERANCE, difference


def calls_during(server, work):
    before = calls_by_rows(server, "sd_unet")
    work()
    return Counter(calls_by_rows(server, "sd_unet")) - Counter(before)


def test_under_light_load_nothing_waits_for_a_batch(server, client):
    assert calls_during(server, lambda: client.generate("a circle", steps=9, scheduler="euler")) == {2: 9}


def test_under_heavy_load_requests_share_unet_calls_up_to_the_limit(demo_repository):
    def draw(steps):
        return client.generate("a circle", steps=steps, width=32, height=32)

    # The server batches by its own timings, and on a busy CPU the bare UNet's are too close to call.
    with (
        serving(demo_repository, env=engines.wrapped_by(engines.parallel)) as server,
        Client(server.url("grpc")) as client,
        ThreadPoolExecutor(24) as pool,
    ):
        calls = calls_during(server, lambda: list(pool.map(draw, range(20, 44))))
    assert max(calls) == 8
    assert 8 * calls[8] > sum(rows * count for rows, count in calls.items()) / 2


def test_prompts_that_arrive_together_are_encoded_in_one_call(server, client):
    def draw(seed):
        return client.generate("red " * 590 + str(seed), steps=1, width=16, height=16, seed=seed).image

    before = len(graph_calls(server, "sd_text_encoder"))
    with ThreadPoolExecutor(48) as pool:
        pictures = list(pool.map(draw, range(96)))
    assert len(graph_calls(server, "sd_text_encoder")) - before < len(pictures)
    assert all(difference(pictures[seed], draw(seed)) <= TOLERANCE for seed in range(0, 96, 8))


def test_a_short_request_of_any_size_does_not_wait_for_a_long_one(roomy):
    # On a busy CPU with the default --max-wait, the long one can be predicted to have no time to spare.
    with Client(roomy.url("grpc"), retries=0) as client, ThreadPoolExecutor(1) as pool:
        long = start_job(pool, client, "overtaken", steps=240, width=64, height=64)
        assert client.generate("a circle", steps=5, width=64, height=64).image.size == (64, 64)
        assert client.generate("a circle", steps=5, width=40, height=72).image.size == (40, 72)
        assert client.progress("overtaken")["state"] == "denoising"
        assert long.result().image.size == (64, 64)


def test_without_guidance_a_picture_is_one_row(server, client):
    before = calls_by_rows(server, "sd_unet").get(1, 0)
    client.generate("a circle", steps=3, scheduler="euler", guidance_scale=1)
    assert calls_by_rows(server, "sd_unet")[1] == before + 3
