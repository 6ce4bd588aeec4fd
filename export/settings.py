"""What export's flags hold. The plain client imports this, to build its commands."""

from dataclasses import dataclass, field
from pathlib import Path

from .target import Target

DEFAULT_MAX_BATCH = 4
DISTILLATIONS = {"turbo": "Turbo", "lightning": "Lightning", "lcm": "LCM"}


@dataclass(frozen=True)
class SourceOptions:
    """Export's flags about the source, beside `--model`."""

    vae: str | None = None
    controlnet: str | None = None
    config: str | None = None
    revision: str | None = None
    variant: str | None = None
    allow_pickle: bool = False
    safety_checker: bool = True
    loras: tuple[tuple[Path, float], ...] = ()
    embeddings: tuple[tuple[Path, str | None], ...] = ()
    clip_skip: int = 1


@dataclass(frozen=True)
class ModelOverrides:
    # One of DISTILLATIONS, or `no`.
    distilled: str | None = None
    steps: int | None = None
    guidance_scale: float | None = None
    scheduler: str | None = None
    native_size: tuple[int, int] | None = None
    prediction_type: str | None = None


@dataclass(frozen=True)
class ExportSettings:
    """What the user chose for an export."""

    target: Target
    engine: str
    precision: str
    # Where a limit is None, the memory plan chooses.
    max_size: tuple[int, int] | None = None
    max_batch: int | None = None
    defer_build: bool = False
    vae_tile: int | None = None
    overrides: ModelOverrides = field(default_factory=ModelOverrides)
    gpu_bytes: int | None = None
    # Whether the user named the engine.
    is_engine_fixed: bool = False
