"""The settings that one image is generated with."""

import math
from dataclasses import dataclass
from decimal import Decimal

from ..models.architecture import Size


@dataclass(frozen=True)
class GenerationParams:
    """A row's settings, with every default filled in. A field that is an input has that input's name."""

    prompt: str
    negative_prompt: str
    # Those of the prompt's tags too, each with its scale.
    loras: str
    # The size that is generated.
    width: int
    height: int
    # The size that the graphs work at: the sides rounded up to the model's multiple.
    padded_width: int
    padded_height: int
    resize_mode: str
    restore_size: int
    # The pixels of the photo, if the output goes back to its size, and otherwise 0.
    restored_area: int
    steps: int
    guidance_scale: float
    strength: float | None  # None unless it starts from an init image.
    seed: int
    scheduler: str
    guidance_cutoff: float
    cache_interval: int
    output_format: str
    output_encoding: str
    prompt_syntax: str
    image_guidance_scale: float | None
    control_scale: float | None  # None without a control image.
    # The batch size of one of its steps with classifier-free guidance (CFG). It is 1 if guidance is off.
    cfg_batch_size: int
    # Whether it runs all its steps whatever the strength, as LCM does.
    runs_all_steps: bool
    # Whether steps x strength is rounded up, as in diffusers' pipelines for flow matching, and not down.
    rounds_steps_up: bool = False
    # The padded pixels of all the photos that the denoiser looks at.
    reference_area: int = 0
    # These five are None unless it is drawn in two passes. Everything above but the size is then about the first.
    first_pass_width: int | None = None
    first_pass_height: int | None = None
    hires_strength: float | None = None
    hires_steps: int | None = None
    hires_upscaler: str | None = None
    previews: int = 0

    @property
    def hires(self) -> int:
        return int(self.hires_steps is not None)

    @property
    def size(self) -> Size:
        return self.width, self.height

    @property
    def padded_size(self) -> Size:
        return self.padded_width, self.padded_height

    @property
    def area(self) -> int:
        """The number of pixels that the graphs work on."""
        return self.padded_width * self.padded_height

    @property
    def denoiser_area(self) -> int:
        """The pixels that a denoiser call costs, since a reference photo is as much work as an image."""
        return self.area + self.reference_area

    @property
    def steps_run(self) -> int:
        """The steps that are really run. Image-to-image skips the first ones, by its strength."""
        if self.strength is None or self.runs_all_steps:
            return self.steps
        if self.rounds_steps_up:
            return max(1, self.steps - int(self.steps - self.steps * self.strength))
        return max(1, int(self.steps * self.strength))

    @property
    def steps_guided(self) -> int:
        """How many of those, from the first on, use guidance."""
        if not self.guided:
            return 0
        # In decimal, since 0.28 x 25 is a little over 7 in binary.
        return math.ceil(Decimal(str(self.guidance_cutoff)) * self.steps_run)

    @property
    def guided(self) -> bool:
        return self.cfg_batch_size > 1 and self.guidance_cutoff > 0

    @property
    def returns_init_image(self) -> bool:
        """With a strength of 0 nothing is generated."""
        return self.strength == 0
