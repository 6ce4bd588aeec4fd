"""The search and its queue, on a device whose speed and pictures are known."""

import asyncio
import math
from types import SimpleNamespace

import pytest
from PIL import Image

from sdtriton.client import SdtritonError
from sdtriton.tuning.search.quality import compare
from sdtriton.tuning.search.queueing import Goal, Speed, devices_needed, predict_p95
from sdtriton.tuning.search.report import to_html, to_json, to_sentences
from sdtriton.tuning.search.samples import Sample
from sdtriton.tuning.search.sampling_settings import Choice
from sdtriton.tuning.search.search import Search
from sdtriton.tuning.search.trials import Confirmation, Drawn

FULL = Choice("default", 30)


class Device:
    """6 s a picture at full quality. Fewer steps cost more quality than shortcuts do, and least with dpmpp_2m."""

    samples = tuple(SimpleNamespace(label=label) for label in ("a circle", "a square", "a star"))

    def __init__(self, hidden_seconds=0.0, slower_in_traffic=1.0, flagged=()):
        self.hidden_seconds, self.slower_in_traffic, self.flagged = hidden_seconds, slower_in_traffic, flagged

    def work(self, choice):
        return 0.1 * choice.steps * (1 + choice.guidance_cutoff) * (0.1 + 0.9 / choice.cache_interval)

    async def warm_up(self, choice):
        pass

    async def draw(self, choice, index):
        loss = (30 - choice.steps) * (1 if choice.scheduler == "dpmpp_2m" else 2) + (choice.scheduler != "default")
        loss += 8 * (1 - choice.guidance_cutoff) + 2 * (choice.cache_interval - 1) ** 2
        picture = Image.new("RGB", (8, 8), (round(loss),) * 3)
        return Drawn(
            SimpleNamespace(image=picture, info={"flagged": index in self.flagged}),
            self.work(choice) + self.hidden_seconds,
        )

    async def draw_all(self, choice):
        return [await self.draw(choice, 0)] * 3

    async def capacity(self, choice, seconds):
        return 60 / (self.work(choice) + self.hidden_seconds)

    async def run_at(self, choice, goal, seconds):
        speed = Speed([self.work(choice) + self.hidden_seconds], await self.capacity(choice, 0))
        p95 = predict_p95(speed.scaled(self.slower_in_traffic), goal.a_minute)
        return Confirmation(100, float(p95 <= goal.p95), p95 if math.isfinite(p95) else None)


def search(goal, min_psnr=20, **device):
    return asyncio.run(Search(Device(**device), FULL, goal, min_psnr, 60, print).run())


def test_a_black_picture_is_no_measure_of_quality():
    with pytest.raises(SdtritonError, match="flagged the picture for 'a square'"):
        search(Goal(20, 30), flagged=[1])


def test_the_simulated_queue_agrees_with_erlangs_for_fixed_times():
    # M/D/1 at a load of 0.5: 95% wait at most 2.05 service times.
    assert predict_p95(Speed([1], 60), 30) == pytest.approx(3.05, rel=0.05)
    assert predict_p95(Speed([1], 60), 60) == math.inf
    assert devices_needed(Speed([6], 10), Goal(40, 30)) == 5
    assert devices_needed(Speed([6], 10), Goal(40, 7)) > 6
    assert devices_needed(Speed([6], 10), Goal(1, 5)) is None


def test_light_traffic_holds_as_it_is():
    finding = search(Goal(3, 30))
    assert to_sentences(finding, FULL)[0] == "This device holds 3 pictures a minute with a p95 of 30 s as it is."
    assert "at full quality, with --scheduler default --steps 30" in to_sentences(finding, Choice("unipc", 9))[0]


def test_it_gives_up_no_more_quality_than_the_traffic_needs():
    findings = [search(Goal(rate, 10)) for rate in (10, 20, 40)]
    assert {finding.verdict for finding in findings} == {"holds with settings"}
    first, second, third = (finding.chosen.quality.psnr for finding in findings)
    assert first > second > third >= 20
    assert all(1 / 0.85 <= each.chosen.speed.capacity / each.goal.a_minute < 2.5 for each in findings)
    assert to_json(findings[2])["full_quality"]["devices"] == 6


@pytest.mark.parametrize("surprise", [{"hidden_seconds": 0.6}, {"slower_in_traffic": 1.3}])
def test_a_choice_that_turns_out_too_slow_is_not_the_answer(surprise):
    finding = search(Goal(30, 10), min_psnr=10, **surprise)
    assert finding.confirmation.held and finding.verdict == "holds with settings"
    assert Device().work(finding.chosen.choice) < Device().work(search(Goal(30, 10), min_psnr=10).chosen.choice)


def test_what_cannot_be_held_gets_a_number_of_devices():
    finding = search(Goal(400, 10), min_psnr=25)
    assert finding.verdict == "can't hold" and not finding.confirmation.held
    assert finding.chosen.quality.psnr >= 25
    assert 2 <= finding.devices_for(finding.chosen) < finding.devices_for(finding.full) == 48
    assert "a picture alone takes 6 s" in to_sentences(search(Goal(1, 0.05)), FULL)[1]


def test_the_page_shows_each_sample_with_its_size_and_seed():
    sample = Sample("a circle", {}, SimpleNamespace(width=8, height=6, seed=3))
    image = Image.new("RGB", (8, 6))
    page = to_html(search(Goal(20, 10)), ["The answer."], [(sample, image, image)], "sd")
    assert "a circle (8x6, seed 3)" in " ".join(page.split()) and page.count("data:image/png") == 2


def test_quality_of_known_pictures():
    grey, lighter = (Image.new("RGB", (3, 40), (level,) * 3) for level in (100, 110))
    assert compare(lighter, grey) == pytest.approx((20 * math.log10(25.5), 0.9955), abs=1e-3)
    assert compare(grey, grey) == (60, 1)
