import threading

import numpy as np
import pytest

from sdtriton.pipeline.batches import OutOfMemoryError
from sdtriton.runtime.scheduling.costs import Cost
from sdtriton.runtime.scheduling.policy import Lanes
from sdtriton.runtime.scheduling.tickets import Ticket
from sdtriton.runtime.worker.step_loop import Run, StepLoop


class Counter:
    """Stands in for a sampler: each step's output is the next step's input."""

    area, next_call, wants_features = 1, ("unet", 1), False

    def __init__(self, value, last, batch_key="a"):
        self.value, self.last, self.batch_key = value, last, batch_key

    @property
    def steps_left(self):
        return self.last - self.value

    def unet_inputs(self):
        return {"sample": np.array([self.value])}

    def advance(self, outputs):
        output = outputs["output"]
        if output.item() == 13:
            raise ValueError("unlucky")
        self.value = output.item()


def run_all(unet, counters):
    """As the rows of one request, all there before the first step."""
    all_added = threading.Event()
    queue = [Ticket(1, 1, 5, 0, 1e12, None, 1, 1)]
    costs = {"unet": Cost([1, 0, 0, 0])}
    loop = StepLoop(
        lambda graph, inputs, wanted: {"output": unet(inputs)},
        costs,
        Lanes(),
        lambda: (queue if all_added.is_set() else [], 1),
    )
    runs = [Run(counter, ticket=1, capacity=4) for counter in counters]
    for run in runs:
        loop.add(run)
    all_added.set()
    return [run.ended for run in runs]


def test_a_failure_ends_only_the_jobs_that_it_touches():
    def add_one(inputs):
        if (inputs["sample"] < 0).any():
            raise RuntimeError
        return inputs["sample"] + 1

    jobs = [Counter(100, 120), Counter(10, 20), Counter(-5, 0, "b")]
    good, unlucky, broken = run_all(add_one, jobs)
    with pytest.raises(ValueError, match="unlucky"):
        unlucky.result(10)
    with pytest.raises(RuntimeError):
        broken.result(10)
    good.result(10)
    assert jobs[0].value == 120


def test_a_lack_of_memory_fails_only_a_picture_that_does_not_fit_alone():
    sizes = []

    def add_one(inputs):
        sizes.append(len(inputs["sample"]))
        if sizes[-1] > 2 or (inputs["sample"] < 0).any():
            raise OutOfMemoryError("unet")
        return inputs["sample"] + 1

    jobs = [*(Counter(100, 103) for _ in range(4)), Counter(-5, 0, "huge")]
    *fitting, huge = run_all(add_one, jobs)
    assert isinstance(huge.exception(10), OutOfMemoryError)
    assert [job.result(10) for job in fitting] == [None] * 4 and {job.value for job in jobs[:4]} == {103}
    assert sizes == [4, 2, 2, 2, 2, 2, 2, 1, 1]
