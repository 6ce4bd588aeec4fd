import threading

import numpy as np
import pytest

from sdtriton.runtime.step_loop import StepLoop


class Counter:
    """Stands in for a sampler: each step's output is the next step's input."""

    def __init__(self, value, last, batch_key="a"):
        self.value, self.last, self.batch_key = value, last, batch_key

    @property
    def done(self):
        return self.value == self.last

    def unet_inputs(self):
        return {"sample": np.array([self.value])}

    def advance(self, output):
        if output.item() == 13:
            raise ValueError("unlucky")
        self.value = output.item()


def test_a_failure_ends_only_the_jobs_that_it_touches():
    all_submitted = threading.Event()

    def add_one(inputs):
        all_submitted.wait()
        if (inputs["sample"] < 0).any():
            raise MemoryError
        return inputs["sample"] + 1

    loop = StepLoop(add_one, lambda job: 4)
    jobs = [Counter(100, 120), Counter(10, 20), Counter(-5, 0, "b")]
    good, unlucky, too_big = map(loop.submit, jobs)
    all_submitted.set()
    with pytest.raises(ValueError, match="unlucky"):
        unlucky.result(10)
    with pytest.raises(MemoryError):
        too_big.result(10)
    good.result(10)
    assert jobs[0].value == 120
