"""A job: one row of a request, which becomes one image, with all that the stages pass on about it."""

import json
import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import safetensors.numpy

from .params import GenerationParams


@dataclass
class Job:
    """It is made in `prepare`, gets its image in `denoise`, and becomes a file in `finish`."""

    params: GenerationParams

    # These go into the `info` output.
    warnings: list[str] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict)
    is_flagged: bool = False
    predicted_seconds: float = 0
    # Of the denoiser calls that it was part of.
    mean_batch_size: float = 0
    device_seconds: float = 0

    # Its request's Caller, as JSON.
    caller: str = "{}"
    # Where its stream waits for previews.
    preview_channel: str | None = None

    # Admission sets these: its request's id in the queue, the worker's number, and its predicted seconds by phase.
    request_id: int = 0
    worker: int = 0
    work: dict[str, float] = field(default_factory=dict)
    # On the monotonic clock, which every process on the machine shares.
    stage_started_at: float = field(default_factory=time.monotonic)

    # If `finish` needs the row's inputs as they were sent: the key that they are kept under.
    kept_inputs: str | None = None

    # [height, width, 3] in 8 bits, already resized to the size that is generated.
    init_image: np.ndarray | None = None
    control_image: np.ndarray | None = None
    # The photos that the denoiser looks at, each at its own size. None stands for the init image above.
    reference_images: list[np.ndarray | None] = field(default_factory=list)
    # [height, width]: true where the image is repainted.
    mask_image: np.ndarray | None = None
    # [prompts, chunks, encoders x text length]. A negative prompt comes first. With no weights, all are 1.
    token_ids: np.ndarray | None = None
    token_weights: np.ndarray | None = None
    # With prompt editing, the two arrays above hold every version of the prompts, and this has each step's version.
    prompt_versions: list[int] = field(default_factory=list)
    # What the worker generated, laid out as `init_image` is.
    output_image: np.ndarray | None = None
    # The final image as the safety checker takes it, and the checker's answer.
    safety_checker_input: np.ndarray | None = None
    safety_checker_scores: np.ndarray | None = None

    @property
    def text_chunks(self) -> int:
        """A long prompt is encoded in several chunks of the text encoder's length."""
        assert self.token_ids is not None
        return self.token_ids.shape[1]

    @property
    def prompt_version_count(self) -> int:
        return max(self.prompt_versions, default=0) + 1

    def with_prompt_version(self, version: int) -> "Job":
        """Returns a copy that has only that version of its prompts."""
        assert self.token_ids is not None
        token_ids = np.split(self.token_ids, self.prompt_version_count)[version]
        token_weights = None
        if self.token_weights is not None:
            token_weights = np.split(self.token_weights, self.prompt_version_count)[version]
        return replace(self, token_ids=token_ids, token_weights=token_weights)

    def end_stage(self, stage: str) -> None:
        """Adds the time since the last stage ended to this stage's timing."""
        now = time.monotonic()
        self.timings[stage] = round(self.timings.get(stage, 0) + now - self.stage_started_at, 4)
        self.stage_started_at = now

    def pack(self) -> bytes:
        """Serialises it for the next stage of the same server, as one string, since a request's rows differ in size.

        It doesn't use pickle, because anyone who can reach Triton can call a stage.
        """
        header, arrays = {"params": vars(self.params)}, {}
        references = {f"reference {index}": photo for index, photo in enumerate(self.reference_images)}
        for name, value in {**vars(self), "reference_images": list(references), **references}.items():
            if isinstance(value, np.ndarray):
                arrays[name] = np.ascontiguousarray(value)
            elif name != "params":
                header[name] = value
        return safetensors.numpy.save({"header": np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays})

    @classmethod
    def unpack(cls, packed: bytes) -> "Job":
        arrays: dict[str, Any] = safetensors.numpy.load(packed)
        header = json.loads(arrays.pop("header").tobytes())
        fields = header | arrays
        references = [fields.pop(name) for name in fields.pop("reference_images")]
        return cls(GenerationParams(**fields.pop("params")), **fields, reference_images=references)
