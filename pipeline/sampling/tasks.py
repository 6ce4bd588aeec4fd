"""How sampling starts in each task, whatever the model.

They follow diffusers' pipelines, down to the order in which those draw random numbers. Admission reads this file, so it
calls only tensors' own methods, and never imports torch.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..models.architecture import INPAINTING, INSTRUCT, Architecture
from ..request.params import GenerationParams

if TYPE_CHECKING:
    from torch import Tensor

    from ..engines import Tensors

# Each call draws more from the picture's generator, in the latents' shape.
Noise = Callable[[], "Tensor"]

# What the VAE's encoder may be given: the photo, and the photo with the part to be repainted blanked out.
INIT_IMAGE, MASKED_IMAGE = "init_image", "masked_image"


class Start(NamedTuple):
    noise: "Tensor"
    # The latents that the noise is added to. With none, the picture starts from noise alone.
    origin: "Tensor | None" = None
    # The photo's latents and a mask, outside which they are put back after each step.
    kept: "tuple[Tensor, Tensor] | None" = None
    # Joined to the latents in each call. Each has one row for all, or a row for each.
    channels: "Sequence[Tensor]" = ()


class TextToImage:
    """The plainest task, which the others add to."""

    def __init__(self, params: GenerationParams, architecture: Architecture) -> None:
        self._plan, self._architecture = params, architecture

    @property
    def images_to_encode(self) -> tuple[str, ...]:
        return ()

    def start(self, encoded: "Tensors", mask: "Tensor | None", draw: Noise) -> Start:
        """`encoded` has the VAE's output for each photo. `mask` is 1 at each latent that is repainted."""
        return Start(draw())

    def guide(self, rows: "Tensor") -> "Tensor":
        """Classifier-free guidance: one prediction from the denoiser's rows."""
        negative, positive = rows.chunk(2)
        return negative.lerp(positive, self._plan.guidance_scale)

    def _sample_latents(self, encoded: "Tensor", draw: Noise) -> "Tensor":
        if self._architecture.has_tiny_vae:
            return self._architecture.to_latents(encoded)
        mean, log_variance = encoded.chunk(2, dim=1)
        return self._architecture.to_latents(mean + (0.5 * log_variance.clamp(-30, 20)).exp() * draw())


class ImageToImage(TextToImage):
    """It starts from the photo with noise added. With a mask, the photo is put back around it after each step."""

    @property
    def images_to_encode(self) -> tuple[str, ...]:
        return (INIT_IMAGE,)

    def start(self, encoded: "Tensors", mask: "Tensor | None", draw: Noise) -> Start:
        photo, noise = self._sample_latents(encoded[INIT_IMAGE], draw), draw()
        if mask is None:
            return Start(noise, photo)
        # diffusers samples the masked photo too, though this model never sees it.
        self._sample_latents(encoded[INIT_IMAGE], draw)
        return Start(noise, None if self._plan.strength == 1 else photo, kept=(photo, mask))


class Inpainting(TextToImage):
    """For a model that also sees the mask, and the photo outside it. With no mask, all is repainted."""

    @property
    def images_to_encode(self) -> tuple[str, ...]:
        return (MASKED_IMAGE,) if self._plan.strength in (None, 1) else (INIT_IMAGE, MASKED_IMAGE)

    def start(self, encoded: "Tensors", mask: "Tensor | None", draw: Noise) -> Start:
        photo = self._sample_latents(encoded[INIT_IMAGE], draw) if INIT_IMAGE in encoded else None
        noise = draw()
        masked = self._sample_latents(encoded[MASKED_IMAGE], draw)
        if mask is None:
            mask = masked.new_ones(masked[:, :1].shape)
        return Start(noise, photo, channels=(mask, masked))


class Editing(TextToImage):
    """InstructPix2Pix. Its rows are: neither photo nor prompt, the photo alone, and both."""

    @property
    def images_to_encode(self) -> tuple[str, ...]:
        return (INIT_IMAGE,)

    def start(self, encoded: "Tensors", mask: "Tensor | None", draw: Noise) -> Start:
        rows = encoded[INIT_IMAGE][:, : self._architecture.latent_channels].repeat(3, 1, 1, 1)
        rows[0].zero_()
        return Start(draw(), channels=(rows,))

    def guide(self, rows: "Tensor") -> "Tensor":
        neither, photo, both = rows.chunk(3)
        params = self._plan
        return neither + params.guidance_scale * (both - photo) + params.image_guidance_scale * (photo - neither)


def task_of(params: GenerationParams, architecture: Architecture) -> TextToImage:
    if architecture.denoiser_type == INSTRUCT:
        return Editing(params, architecture)
    if architecture.denoiser_type == INPAINTING:
        return Inpainting(params, architecture)
    if params.strength is None:
        return TextToImage(params, architecture)
    return ImageToImage(params, architecture)
