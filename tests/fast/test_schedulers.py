"""Where diffusers' schedulers go wrong: a timestep of -1 with trailing spacing, and settings that they ignore."""

import math
from dataclasses import replace

import numpy as np
import pytest

from sdtriton.client import InvalidRequestError
from sdtriton.client.fields import SCHEDULERS
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.sampling.sampler import Sampler
from sdtriton.pipeline.sampling.schedulers import NAMED_SCHEDULERS, count_denoiser_calls, make_scheduler, set_timesteps

AFFECTED = [steps for steps in range(1, 501) if len(np.arange(1000, 0, -1000 / steps)) > steps]


@pytest.fixture
def trailing(demo):
    return replace(demo.manifest, scheduler_config={**demo.manifest.scheduler_config, "timestep_spacing": "trailing"})


@pytest.mark.parametrize("scheduler", [name for name in SCHEDULERS if name != "lcm"])
def test_every_scheduler_makes_the_calls_of_its_steps_and_no_more(demo, trailing, scheduler):
    assert len(AFFECTED) == 29 and AFFECTED[:2] == [61, 103]
    for steps in AFFECTED:
        params = demo.job(steps=steps, scheduler=scheduler).params
        assert len(Sampler(params, trailing, Device()).calls) == count_denoiser_calls(params, trailing), steps
        set_timesteps(made := make_scheduler(scheduler, trailing), steps)
        assert made.timesteps.min() >= 0, steps


def test_the_other_timesteps_are_diffusers_own(trailing):
    for steps in range(1, 501):
        ours, theirs = (make_scheduler("euler", trailing) for _ in range(2))
        set_timesteps(ours, steps)
        theirs.set_timesteps(steps)
        assert ours.timesteps.tolist() == theirs.timesteps[:steps].tolist(), steps
        assert len(ours.sigmas) == steps + 1 and math.isclose(ours.sigmas[-1], 0)


@pytest.mark.parametrize("scheduler", NAMED_SCHEDULERS)
def test_a_scheduler_that_would_ignore_zero_terminal_snr_is_refused(demo, scheduler):
    manifest = replace(
        demo.manifest, scheduler_config={**demo.manifest.scheduler_config, "rescale_betas_zero_snr": True}
    )
    if make_scheduler(scheduler, manifest).alphas_cumprod[-1] < 1e-6:
        assert replace(demo, manifest=manifest).job(scheduler=scheduler)
    else:
        with pytest.raises(InvalidRequestError, match="zero terminal SNR"):
            replace(demo, manifest=manifest).job(scheduler=scheduler)
