"""The keys of `manifest.json`, format 2. Users have these files, so a change here needs a new format and an upgrade.

`pipeline/spec/manifest.py` explains what each value means. Its classes may be renamed freely: `manifest_file.py`
converts between the two, and no key here has a default, so a conversion that misses a rename fails at once.
"""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

FORMAT_VERSION = 2
# The batch size, the latent height and width, the number of text chunks, and any reference tokens.
StoredShape = Annotated[list[int], Field(min_length=4, max_length=5)]


class StoredModel(BaseModel):
    """The base of every stored schema. An unknown key is an error, since writing the file again would lose it."""

    model_config = ConfigDict(extra="forbid")


class StoredDefaults(StoredModel):
    steps: int
    guidance_scale: float
    strength: float
    strength_with_mask: float
    scheduler: str
    guidance_cutoff: float
    cache_interval: int
    image_guidance_scale: float
    control_scale: float
    prompt: str | None
    negative_prompt: str
    hires: int


class StoredLimits(StoredModel):
    max_width: int
    max_height: int
    max_batch: int
    vae_tile: int | None
    longest_side: int | None


class StoredFile(StoredModel):
    size: int
    sha256: str


class StoredGraph(StoredModel):
    fingerprint: str
    error: float
    files: dict[str, StoredFile]
    precision: str
    engine: str
    fallback_reason: str | None
    failed_build: str | None


class StoredWeights(StoredModel):
    fingerprint: str
    precision: str
    files: dict[str, StoredFile]


class StoredProfile(StoredModel):
    smallest: StoredShape
    usual: StoredShape
    largest: StoredShape


class StoredPlan(StoredModel):
    fingerprint: str
    tensorrt: str
    gpu: str
    size: int
    sha256: str
    scratch_sizes: list[int]
    error: float


class StoredMemory(StoredModel):
    gpu_bytes: int
    host_bytes: int
    budget_bytes: int
    room_bytes: int
    engine: str
    flags: list[str]


class StoredHooks(StoredModel):
    file: str
    functions: list[str]
    timeout: float
    processes: int


class StoredManifest(StoredModel):
    format_version: int
    name: str
    version: int
    source: str
    family: str
    target: str
    precision: str
    # Its `kind` names an architecture, whose file in pipeline/models/ declares the other keys.
    architecture: dict[str, Any]
    defaults: StoredDefaults
    untuned_defaults: StoredDefaults
    limits: StoredLimits
    scheduler_class: str
    scheduler_config: dict[str, Any]
    scheduler_corrections: dict[str, Any]
    graphs: dict[str, StoredGraph]
    versions: dict[str, str]
    engine: str
    vae: str | None
    adapters: list[str]
    profiles: dict[str, list[StoredProfile]]
    plans: dict[str, StoredPlan]
    weights: dict[str, StoredWeights]
    torch_past_profiles: list[str]
    quantized: list[str]
    offloaded: list[str]
    memory: StoredMemory | None
    hooks: StoredHooks | None
    preview_decoder: StoredWeights | None
