"""One picture on its way through the stages."""

import json
import math
import time
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

import numpy as np
import safetensors.numpy

from ..models.architecture import Size


@dataclass(frozen=True)
class GenerationParams:
    """A row's settings, with nothing left unsaid."""

    prompt: str
    negative_prompt: str
    width: int
    height: int
    # The size that the graphs work at.
    padded_width: int
    padded_height: int
    resize_mode: str
    steps: int
    guidance_scale: float
    strength: float | None  # None unless it starts from a photo.
    seed: int
    scheduler: str
    guidance_cutoff: float
    cache_interval: int
    output_format: str
    output_encoding: str
    prompt_syntax: str
    image_guidance_scale: float | None
    control_scale: float | None  # None without a control image.
    # In a call to the denoiser, while the picture is guided.
    cfg_batch_size: int
    # Whatever the strength.
    runs_all_steps: bool

    @property
    def size(self) -> Size:
        return self.width, self.height

    @property
    def padded_size(self) -> Size:
        return self.padded_width, self.padded_height

    @property
    def area(self) -> int:
        """What the graphs work on."""
        return self.padded_width * self.padded_height

    @property
    def steps_run(self) -> int:
        return self.steps if self.strength is None or self.runs_all_steps else max(1, int(self.steps * self.strength))

    @property
    def steps_guided(self) -> int:
        # In decimal, since 0.28 x 25 is a little over 7 in binary.
        return math.ceil(Decimal(str(self.guidance_cutoff)) * self.steps_run) if self.guided else 0

    @property
    def guided(self) -> bool:
        return self.cfg_batch_size > 1 and self.guidance_cutoff > 0

    @property
    def returns_init_image(self) -> bool:
        return self.strength == 0


@dataclass
class Job:
    params: GenerationParams
    warnings: list[str] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict)
    is_flagged: bool = False
    # For `info`: the latency that admission predicted, and the mean batch size of its denoiser calls.
    predicted_seconds: float = 0
    mean_batch_size: float = 0
    # Its request's, in the ledger, and the number of the worker that admission chose for that.
    ticket: int = 0
    worker: int = 0
    # Its own share of the work, in seconds by stage.
    work: dict[str, float] = field(default_factory=dict)
    # The monotonic clock is the machine's, so the stages' processes agree on it.
    clock: float = field(default_factory=time.monotonic)

    # [height, width, 3] in 8 bits, at the picture's size.
    init_image: np.ndarray | None = None
    control_image: np.ndarray | None = None
    # [height, width]: true where the picture is repainted.
    mask_image: np.ndarray | None = None
    # [prompts, chunks, encoders x text length]. A negative prompt comes first. With no weights, all are 1.
    token_ids: np.ndarray | None = None
    token_weights: np.ndarray | None = None
    # With prompt editing, those two hold the prompts once for each of their versions. This has each step's version.
    prompt_versions: list[int] = field(default_factory=list)
    # What the worker drew, as `photo` is laid out.
    output_image: np.ndarray | None = None
    # The final picture as the safety checker takes it, and the checker's answer.
    checker_input: np.ndarray | None = None
    checker_scores: np.ndarray | None = None

    @property
    def text_chunks(self) -> int:
        assert self.token_ids is not None
        return self.token_ids.shape[1]

    def with_prompt_version(self, version: int) -> "Job":
        """As if it had only that version of its prompts."""
        assert self.token_ids is not None
        count = max(self.prompt_versions, default=0) + 1
        weights = None if self.token_weights is None else np.split(self.token_weights, count)[version]
        return replace(self, token_ids=np.split(self.token_ids, count)[version], token_weights=weights)

    def end_stage(self, stage: str) -> None:
        now = time.monotonic()
        self.timings[stage] = round(self.timings.get(stage, 0) + now - self.clock, 4)
        self.clock = now

    def pack(self) -> bytes:
        """Rows differ in size, so each crosses to the next stage as one string. Not pickle: anyone can call a stage."""
        header, arrays = {"params": vars(self.params)}, {}
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                arrays[name] = np.ascontiguousarray(value)
            else:
                header.setdefault(name, value)
        return safetensors.numpy.save({"header": np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays})

    @classmethod
    def unpack(cls, packed: bytes) -> "Job":
        arrays: dict[str, Any] = safetensors.numpy.load(packed)
        header = json.loads(arrays.pop("header").tobytes())
        return cls(GenerationParams(**header.pop("params")), **header, **arrays)
