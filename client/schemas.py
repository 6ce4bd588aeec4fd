"""The JSON objects that a server sends. Users' programs read these keys, so none may be renamed or removed.

docs/reference.md explains each key.
"""

from typing import Any, Literal, TypedDict

# How a request ended.
Outcome = Literal["done", "refused", "cancelled", "expired", "invalid", "failed"]


class Info(TypedDict):
    """The `info` output: the settings that made an image, and how the request went. A hook may add keys."""

    prompt: str
    negative_prompt: str
    loras: str
    # Of the image that is returned.
    width: int
    height: int
    # The size that the model drew, and if that went back into the photo, where: left, top, right and bottom.
    drawn_size: list[int]
    region: list[int] | None
    resize_mode: str
    restore_size: int
    # With one pass, `hires` is 0 and the next five are None.
    hires: int
    hires_strength: float | None
    hires_steps: int | None
    hires_upscaler: str | None
    first_pass_width: int | None
    first_pass_height: int | None
    steps: int
    guidance_scale: float
    strength: float | None
    seed: int
    scheduler: str
    guidance_cutoff: float
    cache_interval: int
    output_format: str
    output_encoding: str
    prompt_syntax: str
    image_guidance_scale: float | None
    control_scale: float | None
    version: int
    flagged: bool
    warnings: list[str]
    timings: dict[str, float]
    predicted_seconds: float
    rows_a_call: float
    device_seconds: float


class JobState(TypedDict):
    """What `<name>_jobs` says of a job that has ended, or that it doesn't know."""

    job_id: str
    state: str


class JobProgress(JobState):
    """What `<name>_jobs` says of a job that is queued or running."""

    position: int
    step: int
    steps: int
    seconds_left: float


class LoraList(TypedDict):
    """The names of the LoRAs that have been added to a pipeline."""

    loras: list[str]


class Load(TypedDict):
    """How busy a pipeline has been over the last few seconds."""

    queued: int
    backlog_seconds: float
    max_wait: float
    # While it takes no requests: the message, reason code and retry delay of the error that one would get.
    closed: str | None
    closed_reason: str | None
    retry_after: float | None
    requests: dict[Outcome, int]
    restarts: int
    timings: dict[str, float]
    window_seconds: float
    pictures_a_minute: float
    refusals_a_minute: float
    rows_a_call: float
    busy: dict[str, float]
    cpu: dict[str, float]
    bottleneck: str
    advice: str


class PipelineDescription(TypedDict):
    """What a pipeline is and what it can do. It is a parameter of the ensemble's Triton config."""

    version: int
    source: str
    family: str
    vae: str | None
    adapters: list[str]
    # The most that the ranks of a request's LoRAs may add up to. It is 0 if the pipeline takes none.
    lora_rank: int
    # Which of `before` and `after` it has.
    hooks: list[str]
    # The inputs that can have an effect on this pipeline's images, and those that a request must have.
    inputs: list[str]
    required_inputs: list[str]
    # Those that a request may name.
    schedulers: list[str]
    takes_control_image: bool
    safety_checker: bool
    target: str
    runs_on: str
    engine: str
    engines: dict[str, str]
    fallbacks: dict[str, str]
    precision: str
    native_size: list[int]
    max_size: list[int]
    max_batch: int
    vae_tile: int | None
    default_scheduler_class: str
    defaults: dict[str, Any]
