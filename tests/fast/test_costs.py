import random
from dataclasses import replace

import pytest

from sdtriton.pipeline.engines import OutOfMemoryError
from sdtriton.pipeline.engines.thread_choice import ThreadChoice
from sdtriton.pipeline.spec.manifest import Limits
from sdtriton.runtime.scheduling.calibration import calibrate
from sdtriton.runtime.scheduling.cost_model import CostModel, Measurement


def sd15_step(rows, area):
    """Much as two cores run it: 0.3 s for a guided step at 64 px, and 7 s at 512."""
    return 0.2 + rows * (area * 1e-5 + area * area * 1e-11)


class Device:
    def __init__(self, slowness, most_elements=1e9):
        self.slowness, self.most_elements, self.now = slowness, most_elements, 0

    def prepare_call(self, graph, inputs):
        return lambda: self.call(graph, inputs)

    def call(self, graph, inputs):
        tensor = next(iter(inputs.values()))
        if graph == "unet" and tensor.size > self.most_elements:
            raise OutOfMemoryError(graph)
        area = 0 if graph == "text_encoder" else tensor[0, 0].size * (1 if graph == "vae_encoder" else 64)
        self.now += self.slowness * sd15_step(len(tensor), area) * (4 if graph.startswith("vae") else 1)


@pytest.fixture(scope="module")
def sd15(demo):
    architecture = replace(demo.manifest.architecture, native_width=512, native_height=512)
    return replace(demo.manifest, architecture=architecture, limits=Limits(1024, 1024, 4))


@pytest.mark.parametrize("slowness", [0.01, 0.2, 1, 2.5])
def test_a_minute_of_warm_up_predicts_larger_sizes_and_batches(sd15, slowness):
    device = Device(slowness)
    costs = calibrate(device.prepare_call, sd15, lambda side: 4, may_overlap=False, clock=lambda: device.now).costs
    assert device.now < 60
    for rows, area in ((2, 568 * 712), (8, 512 * 512), (1, 1024 * 1024)):
        assert costs["unet"].seconds(rows, area) == pytest.approx(slowness * sd15_step(rows, area), rel=0.1)


def test_warm_up_ends_within_a_minute_on_a_very_slow_device(sd15):
    device = Device(10)
    costs = calibrate(device.prepare_call, sd15, lambda side: 4, may_overlap=False, clock=lambda: device.now).costs
    assert device.now < 60 and costs["unet"].seconds(2, 512 * 512) > 10 * sd15_step(2, 64 * 64)


def test_warm_up_does_without_what_does_not_fit_in_memory(sd15):
    device = Device(0.01, most_elements=2 * 4 * 32 * 32)
    costs = calibrate(device.prepare_call, sd15, lambda side: 4, may_overlap=False, clock=lambda: device.now).costs
    assert costs["unet"].seconds(2, 256 * 256) == pytest.approx(0.01 * sd15_step(2, 256 * 256), rel=0.1)


def test_it_learns_each_size_and_is_not_misled_by_contention():
    def real(area):
        return 0.02 if area == 4096 else 0.2

    cost, chance = CostModel([0.05, 0, 0, 0]), random.Random(0)
    for call in range(1500):
        area, is_contended = chance.choice([4096, 65536]), call > 500
        cost.learn(
            Measurement(2, area, real(area) * (2 if is_contended else 1) * chance.uniform(0.9, 1.1)), is_contended
        )
    assert [cost.seconds(2, area) for area in (4096, 65536)] == pytest.approx([0.02, 0.2], rel=0.2)


def test_it_follows_a_device_that_slows_down():
    cost = CostModel([1, 0, 0, 0])
    for _ in range(10):
        cost.learn(Measurement(2, 4096, 3))
    assert cost.seconds(2, 4096) == pytest.approx(3, rel=0.05)


def test_a_lone_call_takes_the_threads_that_are_quicker_at_its_size():
    now = [0.0]
    choice, taken = ThreadChoice(lambda: now[0]), {100: [], 100_000: []}
    for _ in range(100):
        for elements, choices in taken.items():
            with choice.wants_few("unet", elements) as few:
                now[0] += 1 if few == (elements == 100) else 2
            choices.append(few)
    assert sum(taken[100]) > 90 and sum(taken[100_000]) < 10
    with choice.wants_few("unet", 100_000), choice.wants_few("unet", 100_000) as few:
        assert few
