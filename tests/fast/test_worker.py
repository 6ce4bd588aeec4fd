"""The step loop, with the demo model on the PyTorch engine. A device that works late stands for a GPU."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sdtriton.client import ServerError
from sdtriton.pipeline.engines import DeviceFaultError, OutOfMemoryError
from sdtriton.pipeline.engines.device import Device, Timer
from sdtriton.runtime.monitoring.counters import Counters
from sdtriton.runtime.scheduling.calibration import Calibration
from sdtriton.runtime.scheduling.cost_model import CostModel
from sdtriton.runtime.scheduling.queued_request import QueuedRequest
from sdtriton.runtime.state.shared_state import SharedState
from sdtriton.runtime.worker import step_loop
from sdtriton.runtime.worker.worker import Worker
from support.load import wait_until
from support.pictures import TOLERANCE, difference, make_mask, make_photo

SMALL = {"width": 32, "height": 32, "steps": 3, "scheduler": "euler", "seed": 1}


class SteadyCost(CostModel):
    """Every batch pays, and the real times teach it nothing."""

    def learn(self, sample, is_contended=False):
        pass


class LateDevice(Device):
    """Notes how many calls it has been given that the host has not yet waited for."""

    calls_ahead = 1

    def __init__(self):
        super().__init__()
        self.unfinished, self.depths, self.is_broken = 0, [], False
        self.may_work = threading.Semaphore(10**6)

    def start_timer(self):
        def wait():
            assert self.may_work.acquire(timeout=30)
            self.unfinished -= 1
            if self.is_broken:
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            return 0.01

        self.unfinished += 1
        self.depths.append(self.unfinished)
        timer = Timer()
        timer.wait = wait
        return timer

    def has_faulted(self):
        return self.is_broken


@pytest.fixture
def run_all(demo, tmp_path):
    @contextmanager
    def run(requests, device=None, **faults):
        """As the rows of one request. Each fault may raise, or change a graph's output."""

        def watched(graph):
            def run_graph(inputs, outputs=("output",)):
                calls.append((graph, len(next(iter(inputs.values())))))
                results = demo.engines[graph].run(inputs, outputs)
                faults.get(graph, lambda *_: None)(inputs, results["output"])
                return results

            return SimpleNamespace(run=run_graph)

        calls, engines = [], {graph: watched(graph) for graph in demo.engines}
        worker = Worker(demo.manifest, engines, device or Device(), Counters(SharedState(tmp_path), "sd"))
        costs = {graph: SteadyCost([1, 0, 0, 0]) for graph in engines}
        loop = worker.start(Calibration(costs, 0), lambda: ([QueuedRequest(0, 0, 5, 0, 1e12, None, 1, 1)], 1))
        pictures = [worker.make_generation(demo.job(**request)) for request in requests]
        loop.add(*pictures)
        try:
            yield SimpleNamespace(ends=[picture.result for picture in pictures], calls=calls, loop=loop, jobs=pictures)
        finally:
            loop.close()

    return run


@pytest.mark.parametrize("device", [Device, LateDevice])
def test_a_mixed_batch_gives_each_its_own_picture(demo, run_all, device):
    photo = {"init_image": make_photo(32, 32), "strength": 0.7, "steps": 6}
    requests = [
        {**SMALL, "prompt": "a red circle"},
        {**SMALL, "prompt": "a white square", "scheduler": "euler_a", "guidance_scale": 1, "cache_interval": 2},
        {**SMALL, "prompt": "a green circle", **photo, "scheduler": "unipc", "guidance_cutoff": 0.5},
        {**SMALL, "prompt": "a (blue:1.5) circle", "prompt_syntax": "a1111", "width": 40, "cache_interval": 3},
        {**SMALL, "prompt": "a [red|green] circle", "prompt_syntax": "a1111", "guidance_cutoff": 0.3},
    ]
    with run_all(requests, device()) as run:
        pictures = [end.result(30) for end in run.ends]
    for request, picture in zip(requests, pictures, strict=True):
        assert difference(picture, demo.draw(**request)) <= TOLERANCE
    # The five different prompts, the negative one among them, in one call. Then four pictures of one size together.
    assert run.calls[:3] == [("text_encoder", 5), ("vae_encoder", 1), ("unet", 7)]


def test_the_host_stays_one_call_ahead_of_the_device(run_all):
    device = LateDevice()
    with run_all([{**SMALL, "steps": 8}], device) as run:
        run.ends[0].result(30)
    assert device.depths == [1] + [2] * 9 and device.unfinished == 0


def test_a_picture_is_answered_only_once_the_device_has_ended_it_and_a_cancel_is_quick(run_all):
    device = LateDevice()
    device.may_work = threading.Semaphore(4)
    with run_all([SMALL, {**SMALL, "width": 40, "steps": 100}], device) as run:
        # The text, three steps and the decoder, which the device has yet to end; and the next picture's first step.
        while len(run.calls) < 6:
            assert not run.ends[0].done()
        assert not run.ends[0].done()
        run.loop.remove(run.jobs[1])
        device.may_work.release(100)
        run.ends[0].result(30)
    assert len(run.calls) == 6


def test_nan_fails_only_its_own_picture_and_names_the_graph(demo, run_all):
    def at_one_timestep(inputs, output):
        output[inputs["timestep"][:, 0] == 501] = torch.nan

    def at_one_width(inputs, output):
        output *= torch.inf if output.shape[-1] == 24 else 1

    requests = [SMALL, {**SMALL, "steps": 2}, {**SMALL, "width": 24}]
    masked = {**requests[1], "init_image": make_photo(32, 32), "mask_image": make_mask(32, 32)}
    with run_all([*requests, masked], unet=at_one_timestep, vae_decoder=at_one_width) as run:
        sound, *failed = run.ends
        for end, graph in zip(failed, ("unet", "vae_decoder", "unet"), strict=True):
            with pytest.raises(ServerError, match=f"the {graph}'s numbers overflowed.*--precision fp32"):
                end.result(30)
        assert difference(sound.result(30), demo.draw(**SMALL)) <= TOLERANCE
    assert ("unet", 6) in run.calls


def test_a_failure_ends_only_the_pictures_in_its_call(run_all):
    def at_one_width(inputs, output):
        if output.shape[-1] == 5:
            raise RuntimeError("broken")

    with run_all([{**SMALL, "width": 40}, SMALL], unet=at_one_width) as run:
        assert str(run.ends[0].exception(30)) == "broken" and run.ends[1].result(30).dtype == np.uint8
        assert not run.loop.fault


def test_a_lack_of_memory_fails_only_a_picture_that_does_not_fit_alone(run_all):
    def cramped(inputs, output):
        if output.numel() > 4 * 4 * 4 * 4:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    with run_all([*[SMALL] * 4, {**SMALL, "width": 128}], unet=cramped) as run:
        *fitting, huge = run.ends
        assert isinstance(huge.exception(30), OutOfMemoryError)
        assert len({end.result(30).tobytes() for end in fitting}) == 1
    assert [rows for graph, rows in run.calls if graph == "unet"] == [8, 4, 4, 4, 4, 4, 4, 2, 2]


def test_a_fault_that_shows_late_fails_every_picture_and_is_reported(run_all):
    def break_device(inputs, output):
        device.is_broken = True

    device = LateDevice()
    with run_all([SMALL, {**SMALL, "width": 40}], device, vae_decoder=break_device) as run:
        assert all(isinstance(end.exception(30), DeviceFaultError) for end in run.ends)
        assert "illegal memory access" in str(run.loop.fault)


def test_a_call_that_never_ends_counts_as_a_hang(run_all, monkeypatch):
    monkeypatch.setattr(step_loop, "_STUCK_SECONDS", 0.2)
    monkeypatch.setattr(step_loop, "_STUCK_FACTOR", 0)
    released = threading.Event()
    with run_all([SMALL], unet=lambda *_: released.wait(30)) as run:
        wait_until(lambda: run.loop.is_stuck, 30)
        released.set()
        run.ends[0].result(30)
        wait_until(lambda: not run.loop.is_stuck, 30)
