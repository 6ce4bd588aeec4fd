"""SDXL: Stable Diffusion with two text encoders, and a UNet that also takes a pooled text embedding and the size."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from .sd import StableDiffusion, StoredStableDiffusion

if TYPE_CHECKING:
    from torch import Tensor

    from ..engines import Tensors
    from ..engines.device import Device
    from ..request.job import Job

# The height and width before cropping, the crop's corner, and the height and width that are wanted.
SIZE_CONDITIONS = 6


class StoredStableDiffusionXl(StoredStableDiffusion):
    """The keys that it adds to `manifest.json`."""

    pooled_width: int
    zeros_for_no_negative: bool


@dataclass(frozen=True, kw_only=True)
class StableDiffusionXl(StableDiffusion):
    """SDXL and its variants. It is a short example of an architecture that builds on another."""

    kind: ClassVar[str] = "sdxl"
    stored_schema: ClassVar[type] = StoredStableDiffusionXl
    text_encoders: ClassVar[tuple[str, ...]] = ("text_encoder", "text_encoder_2")

    # The width of the second encoder's pooled embedding of a whole prompt.
    pooled_width: int
    # Whether an empty negative prompt is given as zeros, rather than encoded.
    zeros_for_no_negative: bool

    @property
    def spreads_steps_over_strength(self) -> bool:
        return False

    @property
    def condition_widths(self) -> tuple[int, int, int]:
        return self.pooled_width, SIZE_CONDITIONS, self.guidance_width

    def text_shape(self) -> tuple[int, ...]:
        """The pooled embedding is appended as one more token, so that the graph has a single output."""
        return self.text_length + 1, self.text_width

    def conditioning(self, job: "Job", encoded: "Tensor", device: "Device") -> "Tensors":
        import torch

        params, inputs = job.params, super().conditioning(job, encoded, device)
        # The first chunk's pooled embedding stands for the whole prompt.
        pooled = self.to_cfg_batch(encoded[:: job.text_chunks, self.text_length, : self.pooled_width], params)
        if self.zeros_for_no_negative and params.guided and not params.negative_prompt:
            inputs["text"][:-1].zero_()
            pooled[:-1].zero_()
        width, height = params.padded_size
        sizes = np.array([[height, width, 0, 0, height, width]] * params.cfg_batch_size, np.float32)
        conditions = [pooled, device.upload(sizes)]
        if self.guidance_width:
            conditions.append(inputs["conditions"])
        return {**inputs, "conditions": torch.cat(conditions, dim=1)}


ARCHITECTURE = StableDiffusionXl
