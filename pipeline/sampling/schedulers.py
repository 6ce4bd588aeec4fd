"""Makes diffusers' schedulers from the names that a request may give."""

import json
import math
from copy import deepcopy
from functools import cache
from typing import Any

from ...client.fields import SCHEDULERS
from ..request.params import GenerationParams
from ..spec.manifest import Manifest

_NO_KARRAS = {"use_karras_sigmas": False}
NAMED_SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "ddim": ("DDIMScheduler", {}),
    "pndm": ("PNDMScheduler", {}),
    "euler": ("EulerDiscreteScheduler", _NO_KARRAS),
    "euler_a": ("EulerAncestralDiscreteScheduler", {}),
    "heun": ("HeunDiscreteScheduler", _NO_KARRAS),
    "dpmpp_2m": ("DPMSolverMultistepScheduler", {"algorithm_type": "dpmsolver++", **_NO_KARRAS}),
    "dpmpp_2m_karras": ("DPMSolverMultistepScheduler", {"algorithm_type": "dpmsolver++", "use_karras_sigmas": True}),
    "dpmpp_2m_sde": ("DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++", **_NO_KARRAS}),
    "unipc": ("UniPCMultistepScheduler", _NO_KARRAS),
    "lcm": ("LCMScheduler", {}),
}
FLOW_MATCH_EULER = "FlowMatchEulerDiscreteScheduler"
# Those for a model that was trained by flow matching. The two are the same.
_FLOW_SCHEDULERS = ("default", "euler")
# The prefixes of diffusers' scheduler classes that don't support zero terminal SNR, and sample prediction.
_WITHOUT_ZERO_SNR = ("PNDM", "Heun", "LMS", "KDPM2", "DEIS", "DPMSolverSinglestep", "DPMSolverSDE", "SASolver")
_WITHOUT_SAMPLE = ("PNDM", "EulerAncestral")


def make_scheduler(name: str, manifest: Manifest) -> Any:
    class_name, overrides = _resolve(name, manifest)
    # A scheduler keeps state. Copying an unused one takes a fifth of the time that reading its config does.
    return deepcopy(_pristine_scheduler(class_name, json.dumps(manifest.scheduler_config), json.dumps(overrides)))


def set_timesteps(scheduler: Any, steps: int, **options: Any) -> None:
    """Calls the scheduler's `set_timesteps`, and works around a rounding fault in diffusers.

    With trailing spacing, diffusers counts down from the last timestep in strides of `timesteps / steps`. Where that
    division rounds down, as for 61 steps of 1,000, one stride too many fits, and it lands on timestep -1.
    """
    total = scheduler.config.num_train_timesteps
    if scheduler.config.get("timestep_spacing") == "trailing" and math.ceil(total / (total / steps)) > steps:
        steps = _DivisorThatRoundsUp(steps)
    scheduler.set_timesteps(steps, **options)


class _DivisorThatRoundsUp(int):
    """A step count that fixes the stride inside any scheduler, each of which derives its tables in its own way."""

    def __rtruediv__(self, dividend: int) -> float:
        return math.nextafter(dividend / int(self), math.inf)


def find_incompatibility(class_name: str, config: dict[str, Any]) -> str | None:
    """Returns what the model needs that this scheduler would ignore or fail on, if anything."""
    if config.get("rescale_betas_zero_snr") and class_name.startswith(_WITHOUT_ZERO_SNR):
        return "zero terminal SNR"
    if config.get("prediction_type") == "sample" and class_name.startswith(_WITHOUT_SAMPLE):
        return "a denoiser that predicts the picture itself"
    return None


def usable_schedulers(manifest: Manifest) -> list[str]:
    """Returns the names that a request to this pipeline may give."""
    if manifest.architecture.is_flow_matching:
        return list(_FLOW_SCHEDULERS)
    config = manifest.scheduler_config
    return [
        name for name in SCHEDULERS if name == "default" or not find_incompatibility(NAMED_SCHEDULERS[name][0], config)
    ]


def max_steps(name: str, manifest: Manifest) -> int | None:
    """Returns the scheduler's limit on steps, if it has one. LCM picks among those that it was distilled on."""
    if _resolve(name, manifest)[0] != "LCMScheduler":
        return None
    return manifest.scheduler_config.get("original_inference_steps", 50)


def count_denoiser_calls(params: GenerationParams, manifest: Manifest, steps: int | None = None) -> int:
    """Counts the calls in the image's first `steps`, or in all. It makes no scheduler, since that needs torch."""
    if steps is None:
        steps = params.steps_run
    if params.returns_init_image or not steps:
        return 0
    class_name = _resolve(params.scheduler, manifest)[0]
    if class_name.startswith(("Heun", "KDPM2", "DPMSolverSDE")):
        return min(2 * steps, 2 * params.steps_run - 1)
    if class_name == "PNDMScheduler" and params.steps > 1:
        if manifest.scheduler_config.get("skip_prk_steps"):
            # Its first step takes two calls.
            return steps + 1
        # Its first three steps take four calls each.
        return steps + 3 * min(3, steps)
    return steps


def _resolve(name: str, manifest: Manifest) -> tuple[str, dict[str, Any]]:
    """Returns the diffusers class that a scheduler's name stands for, and the config values to override."""
    if name == "default" or manifest.architecture.is_flow_matching:
        return manifest.scheduler_class, manifest.scheduler_corrections
    return NAMED_SCHEDULERS[name]


@cache
def _pristine_scheduler(class_name: str, config: str, overrides: str) -> Any:
    import diffusers  # Only the worker needs torch; the other stages stay small without it.

    from .flow_matching import FlowMatchScheduler

    scheduler_class = FlowMatchScheduler if class_name == FLOW_MATCH_EULER else getattr(diffusers, class_name)
    return scheduler_class.from_config(json.loads(config), **json.loads(overrides))
