from dataclasses import dataclass, field

from .family import Overrides
from .target import Target

DEFAULT_MAX_BATCH = 4


@dataclass(frozen=True)
class Settings:
    """What the user chose for an export."""

    target: Target
    engine: str
    precision: str
    max_size: tuple[int, int] | None = None
    max_batch: int = DEFAULT_MAX_BATCH
    defer_build: bool = False
    vae_tile: int | None = None
    overrides: Overrides = field(default_factory=Overrides)
