import time
from concurrent.futures import ThreadPoolExecutor

from support.pictures import TOLERANCE, difference
from support.stock import calls_by_rows, statistics


def wait_for_unet(server):
    calls = statistics(server, "sd_unet").execution_count
    while statistics(server, "sd_unet").execution_count == calls:
        time.sleep(0.005)


def test_separate_requests_share_unet_calls_up_to_the_limit(server, client):
    before = calls_by_rows(server, "sd_unet")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda steps: client.generate("a circle", steps=steps), range(100, 106)))
    after = calls_by_rows(server, "sd_unet")
    assert after[8] > before.get(8, 0)
    assert max(after) == 8


def test_the_dynamic_batcher_merges_separate_requests_for_the_text_encoder(server, client):
    def calls_saved():
        encoder = statistics(server, "sd_text_encoder")
        return encoder.inference_stats.success.count - encoder.execution_count

    def draw(seed):
        return client.generate("red " * 590 + str(seed), steps=1, width=16, height=16, seed=seed).image

    before = calls_saved()
    with ThreadPoolExecutor(48) as pool:
        pictures = list(pool.map(draw, range(96)))
    assert calls_saved() > before
    assert all(difference(pictures[seed], draw(seed)) <= TOLERANCE for seed in range(0, 96, 8))


def test_a_request_joins_a_running_batch_and_leaves_when_done(server, client):
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(client.generate, "a square", steps=500, scheduler="heun", width=128, height=128)
        wait_for_unet(server)
        shared = calls_by_rows(server, "sd_unet").get(4, 0)
        client.generate("a circle", steps=5, scheduler="euler", width=128, height=128)
        assert calls_by_rows(server, "sd_unet")[4] == shared + 5
        assert client.generate("a circle", steps=5, width=40, height=72).image.size == (40, 72)
        assert not long.done()
        assert long.result().image.size == (128, 128)


def test_without_guidance_a_picture_is_one_row(server, client):
    before = calls_by_rows(server, "sd_unet").get(1, 0)
    client.generate("a circle", steps=3, scheduler="euler", guidance_scale=1)
    assert calls_by_rows(server, "sd_unet")[1] == before + 3
