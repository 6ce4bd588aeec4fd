"""The values of export's flags. The plain client imports this to build its commands, so it must stay light."""

from dataclasses import dataclass, field
from pathlib import Path

from .target import Target

DEFAULT_MAX_BATCH = 4
DEFAULT_HOOK_TIMEOUT = 20
DEFAULT_HOOK_PROCESSES = 8
# The ways to distil a model for few steps: each value of --distilled, and its title.
DISTILLATIONS = {"turbo": "Turbo", "lightning": "Lightning", "lcm": "LCM"}


@dataclass(frozen=True)
class SourceOptions:
    """The flags beside `--model` that say which files to read, and what to add to the model."""

    vae: str | None = None
    controlnet: str | None = None
    config: str | None = None
    revision: str | None = None
    variant: str | None = None
    allow_pickle: bool = False
    safety_checker: bool = True
    # Each file or folder, and its scale.
    loras: tuple[tuple[Path, float], ...] = ()
    # Each file, and the word that the user chose for it.
    embeddings: tuple[tuple[Path, str | None], ...] = ()
    clip_skip: int = 1
    t5: bool = True


@dataclass(frozen=True)
class ModelOverrides:
    """The flags that set defaults, or overrule what export would detect. Where one is None, export decides."""

    # One of DISTILLATIONS, or `no`.
    distilled: str | None = None
    steps: int | None = None
    guidance_scale: float | None = None
    scheduler: str | None = None
    prompt: str | None = None
    negative_prompt: str | None = None
    strength: float | None = None
    hires: bool = False
    native_size: tuple[int, int] | None = None
    prediction_type: str | None = None


@dataclass(frozen=True)
class HooksFile:
    """The file that `--hooks` names, as it was when it was checked, and the limits for its hooks."""

    name: str
    source: bytes
    functions: list[str]
    timeout: float
    processes: int


@dataclass(frozen=True)
class ExportSettings:
    """The user's choices of hardware, engine, precision and limits for an export."""

    target: Target
    engine: str
    precision: str
    # Where a limit is None, the memory plan chooses.
    max_size: tuple[int, int] | None = None
    max_batch: int | None = None
    defer_build: bool = False
    vae_tile: int | None = None
    overrides: ModelOverrides = field(default_factory=ModelOverrides)
    # 0 unless it takes LoRAs per request.
    lora_rank: int = 0
    # From --gpu-memory.
    gpu_bytes: int | None = None
    # Whether the user named the engine.
    is_engine_fixed: bool = False
    hooks: HooksFile | None = None
    # None leaves the pipeline's own number, from an earlier export.
    versions_kept: int | None = None
