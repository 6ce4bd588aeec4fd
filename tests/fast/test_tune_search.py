"""The search and its queue, on a device whose speed and images are known."""

import asyncio
import math
from types import SimpleNamespace

import pytest
from PIL import Image

from sdtriton.client import SdtritonError
from sdtriton.tuning.search.quality import compare
from sdtriton.tuning.search.queueing import Goal, Performance, devices_needed, predict_p95
from sdtriton.tuning.search.report import to_html, to_json, to_sentences
from sdtriton.tuning.search.results import ImagePair
from sdtriton.tuning.search.samples import Sample
from sdtriton.tuning.search.sampling_settings import SamplingSettings
from sdtriton.tuning.search.search import Search
from sdtriton.tuning.search.trials import TimedResult, TrafficTrial

FULL = SamplingSettings("default", 30)


class Device:
    """6 s an image at full quality. Fewer steps cost more quality than approximations, least with dpmpp_2m."""

    samples = tuple(SimpleNamespace(label=label) for label in ("a circle", "a square", "a star"))

    def __init__(self, hidden_seconds=0.0, slower_in_traffic=1.0, flagged=()):
        self.hidden_seconds, self.slower_in_traffic, self.flagged = hidden_seconds, slower_in_traffic, flagged

    def predict_seconds(self, settings):
        return 0.1 * settings.steps * (1 + settings.guidance_cutoff) * (0.1 + 0.9 / settings.cache_interval)

    async def warm_up(self, settings):
        pass

    async def generate(self, settings, index):
        loss = (30 - settings.steps) * (1 if settings.scheduler == "dpmpp_2m" else 2) + (
            settings.scheduler != "default"
        )
        loss += 8 * (1 - settings.guidance_cutoff) + 2 * (settings.cache_interval - 1) ** 2
        image = Image.new("RGB", (8, 8), (round(loss),) * 3)
        return TimedResult(
            SimpleNamespace(image=image, info={"flagged": index in self.flagged, "region": None}),
            self.predict_seconds(settings) + self.hidden_seconds,
        )

    async def generate_all(self, settings):
        return [await self.generate(settings, 0)] * 3

    async def measure_capacity(self, settings, seconds):
        return 60 / (self.predict_seconds(settings) + self.hidden_seconds)

    async def run_traffic(self, settings, goal, seconds):
        performance = Performance(
            [self.predict_seconds(settings) + self.hidden_seconds], await self.measure_capacity(settings, 0)
        )
        p95 = predict_p95(performance.scaled(self.slower_in_traffic), goal.rate)
        return TrafficTrial(100, float(p95 <= goal.p95), p95 if math.isfinite(p95) else None)


def search(goal, min_psnr=20, **device):
    return asyncio.run(Search(Device(**device), FULL, goal, min_psnr, 60, print).run())


def test_a_black_image_is_no_measure_of_quality():
    with pytest.raises(SdtritonError, match="flagged the picture for 'a square'"):
        search(Goal(20, 30), flagged=[1])


def test_the_simulated_queue_agrees_with_erlangs_for_fixed_times():
    # M/D/1 at a load of 0.5: 95% wait at most 2.05 service times.
    assert predict_p95(Performance([1], 60), 30) == pytest.approx(3.05, rel=0.05)
    assert predict_p95(Performance([1], 60), 60) == math.inf
    assert devices_needed(Performance([6], 10), Goal(40, 30)) == 5
    assert devices_needed(Performance([6], 10), Goal(40, 7)) > 6
    assert devices_needed(Performance([6], 10), Goal(1, 5)) is None


def test_light_traffic_holds_as_it_is():
    result = search(Goal(3, 30))
    assert to_sentences(result, FULL)[0] == "This device holds 3 pictures a minute with a p95 of 30 s as it is."
    assert (
        "at full quality, with --scheduler default --steps 30" in to_sentences(result, SamplingSettings("unipc", 9))[0]
    )


def test_it_gives_up_no_more_quality_than_the_traffic_needs():
    results = [search(Goal(rate, 10)) for rate in (10, 20, 40)]
    assert {result.verdict for result in results} == {"holds with settings"}
    first, second, third = (result.chosen.quality.psnr for result in results)
    assert first > second > third >= 20
    assert all(1 / 0.85 <= each.chosen.performance.capacity / each.goal.rate < 2.5 for each in results)
    assert to_json(results[2])["full_quality"]["devices"] == 6


@pytest.mark.parametrize("surprise", [{"hidden_seconds": 0.6}, {"slower_in_traffic": 1.3}])
def test_a_choice_that_turns_out_too_slow_is_not_the_answer(surprise):
    result = search(Goal(30, 10), min_psnr=10, **surprise)
    assert result.traffic_trial.met_goal and result.verdict == "holds with settings"
    assert Device().predict_seconds(result.chosen.settings) < Device().predict_seconds(
        search(Goal(30, 10), min_psnr=10).chosen.settings
    )


def test_what_cannot_be_held_gets_a_number_of_devices():
    result = search(Goal(400, 10), min_psnr=25)
    assert result.verdict == "can't hold" and not result.traffic_trial.met_goal
    assert result.chosen.quality.psnr >= 25
    assert 2 <= result.devices_for(result.chosen) < result.devices_for(result.full_quality) == 48
    assert "a picture alone takes 6 s" in to_sentences(search(Goal(1, 0.05)), FULL)[1]


def test_the_page_shows_each_sample_with_its_size_and_seed():
    sample = Sample("a circle", {}, SimpleNamespace(width=8, height=6, seed=3))
    image = Image.new("RGB", (8, 6))
    page = to_html(search(Goal(20, 10)), ["The answer."], [ImagePair(sample, image, image)], "sd")
    assert "a circle (8x6, seed 3)" in " ".join(page.split()) and page.count("data:image/png") == 2


def test_quality_of_known_images():
    grey, lighter = (Image.new("RGB", (3, 40), (level,) * 3) for level in (100, 110))
    assert compare(lighter, grey) == pytest.approx((20 * math.log10(25.5), 0.9955), abs=1e-3)
    assert compare(grey, grey) == (60, 1)
