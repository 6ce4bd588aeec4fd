"""Maps WebUI's samplers and schedule types to a pipeline's schedulers, and back."""

from dataclasses import dataclass

from ...client.schemas import PipelineDescription
from ..errors import bad_request
from .fields import Request


@dataclass(frozen=True)
class Sampler:
    """One of WebUI's samplers. `uniform` and `karras` are our schedulers for it with those two schedule types."""

    name: str
    aliases: tuple[str, ...]
    uniform: str
    karras: str | None = None
    # The schedule type that "Automatic" means in WebUI. None if WebUI ignores the schedule type for this sampler.
    automatic: str | None = "uniform"
    # The eta that our scheduler has. None if eta has no effect on this sampler.
    eta: int | None = None


SAMPLERS = (
    Sampler("DPM++ 2M", ("k_dpmpp_2m",), "dpmpp_2m", "dpmpp_2m_karras", automatic="karras"),
    Sampler("DPM++ 2M SDE", ("k_dpmpp_2m_sde",), "dpmpp_2m_sde", automatic="exponential", eta=1),
    Sampler("Euler a", ("k_euler_a", "k_euler_ancestral"), "euler_a", eta=1),
    Sampler("Euler", ("k_euler",), "euler"),
    Sampler("Heun", ("k_heun",), "heun"),
    Sampler("DDIM", ("ddim",), "ddim", automatic=None, eta=0),
    Sampler("PLMS", ("plms",), "pndm", automatic=None),
    Sampler("UniPC", ("unipc",), "unipc", automatic=None),
    Sampler("LCM", ("k_lcm",), "lcm"),
)
_BY_NAME = {name.lower(): sampler for sampler in SAMPLERS for name in (sampler.name, *sampler.aliases)}
# What SillyTavern, webuiapi and older LibreChats send, whatever the server lists.
_STOCK_SAMPLERS = ("ddim", "euler a", "dpm++ 2m karras")
# Each spaces the steps evenly over the model's own timesteps.
_UNIFORM_SCHEDULES = ("uniform", "normal", "simple")
_WEBUIAPI_ETA = 1
# For a pipeline's `default` scheduler, which is known only by its class.
_NAME_BY_CLASS = {
    "DPMSolverMultistepScheduler": "DPM++ 2M",
    "EulerAncestralDiscreteScheduler": "Euler a",
    "EulerDiscreteScheduler": "Euler",
    "FlowMatchEulerDiscreteScheduler": "Euler",
    "HeunDiscreteScheduler": "Heun",
    "DDIMScheduler": "DDIM",
    "PNDMScheduler": "PLMS",
    "UniPCMultistepScheduler": "UniPC",
    "LCMScheduler": "LCM",
}


def usable_samplers(description: PipelineDescription) -> list[Sampler]:
    return [sampler for sampler in SAMPLERS if sampler.uniform in description["schedulers"]]


def usable_schedule_types(description: PipelineDescription) -> list[str]:
    has_karras = any(sampler.karras for sampler in usable_samplers(description))
    return ["Automatic", "Uniform", "Karras"] if has_karras else ["Automatic", "Uniform"]


def choose_scheduler(request: Request, description: PipelineDescription) -> tuple[str | None, list[str]]:
    """Returns the scheduler, or None for the pipeline's default, and any warnings."""
    field = "sampler_name" if request.sampler_name else "sampler_index"
    asked = request.sampler_name or request.sampler_index
    schedule = request.scheduler.lower()
    if asked is None:
        _require_even_schedule(schedule, "the model's own sampler")
        return None, []
    name = asked.lower()
    # Before version 1.9, the schedule type was part of the sampler's name.
    if name.endswith(" karras"):
        name, schedule = name.removesuffix(" karras"), "karras"
    sampler, usable = _BY_NAME.get(name), usable_samplers(description)
    if sampler and sampler in usable and (sampler.karras or name == asked.lower()):
        scheduler, warnings = _with_schedule(sampler, schedule)
        return scheduler, warnings + _check_eta(sampler, request.eta)
    if asked.lower() in _STOCK_SAMPLERS:
        _require_even_schedule(request.scheduler.lower(), "the model's own sampler")
        return None, [f"{field} {asked} can't sample this model, so its own sampler was used"]
    names = ", ".join(each.name for each in usable)
    raise bad_request(f"{field} must be one of {names} with this model, not {asked[:40]!r}", field)


def name_scheduler(scheduler: str, description: PipelineDescription) -> tuple[str, str]:
    """Returns WebUI's sampler and schedule type for one of our schedulers."""
    for sampler in SAMPLERS:
        if scheduler == sampler.karras:
            return sampler.name, "Karras"
        if scheduler == sampler.uniform:
            return sampler.name, "Automatic" if sampler.automatic in (None, "uniform") else "Uniform"
    class_name = description["default_scheduler_class"]
    name = _NAME_BY_CLASS.get(class_name, class_name)
    # Its config may ask for Karras sigmas, but few do.
    return name, "Uniform" if name == "DPM++ 2M" else "Automatic"


def _with_schedule(sampler: Sampler, schedule: str) -> tuple[str, list[str]]:
    if schedule in _UNIFORM_SCHEDULES:
        return sampler.uniform, []
    if sampler.karras and schedule in ("karras", "automatic"):
        return sampler.karras, []
    if sampler.automatic is None and schedule != "automatic":
        return sampler.uniform, [f"scheduler has no effect on {sampler.name}, as in WebUI"]
    _require_even_schedule(schedule, sampler.name, "Automatic, Uniform or Karras" if sampler.karras else None)
    if sampler.automatic not in (None, "uniform"):
        return sampler.uniform, [f"scheduler is Uniform for {sampler.name}, where WebUI's is {sampler.automatic}"]
    return sampler.uniform, []


def _require_even_schedule(schedule: str, sampler_name: str, choices: str | None = None) -> None:
    if schedule not in ("automatic", *_UNIFORM_SCHEDULES):
        message = f"scheduler must be {choices or 'Automatic or Uniform'} with {sampler_name}, not {schedule[:40]!r}"
        raise bad_request(message, "scheduler")


def _check_eta(sampler: Sampler, eta: float | None) -> list[str]:
    if sampler.eta is None or eta in (None, sampler.eta):
        return []
    if eta == _WEBUIAPI_ETA:
        return [f"eta is always {sampler.eta} with {sampler.name}"]
    raise bad_request(f"eta must be {sampler.eta} with {sampler.name}, or be left out", "eta")
