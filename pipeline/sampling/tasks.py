"""How sampling starts in each task, whatever the model: text-to-image, image-to-image, inpainting and editing.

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

# Each call draws more noise from the image's random generator, in the latents' shape.
DrawNoise = Callable[[], "Tensor"]

# What the VAE's encoder may be given: the init image, and that with the part to be repainted blanked out.
INIT_IMAGE, MASKED_IMAGE = "init_image", "masked_image"
# In place of the encoded init image, a task may be given the latents to start from.
INIT_LATENTS = "init_latents"


class SamplingStart(NamedTuple):
    """What a task gives the sampler to start from."""

    noise: "Tensor"
    # The latents that the noise is added to. With none, sampling starts from noise alone.
    init_latents: "Tensor | None" = None
    # The init image's latents and a mask, outside which they are put back after each step.
    kept: "tuple[Tensor, Tensor] | None" = None
    # Concatenated to the latents in each call. Each has a batch size of 1, or that of the CFG batch.
    extra_channels: "Sequence[Tensor]" = ()


class TextToImage:
    """The plainest task, and the base class of the others."""

    def __init__(self, params: GenerationParams, architecture: Architecture) -> None:
        self._params, self._architecture = params, architecture

    @property
    def images_to_encode(self) -> tuple[str, ...]:
        return ()

    def start(self, encoded: "Tensors", mask: "Tensor | None", draw_noise: DrawNoise) -> SamplingStart:
        """`encoded` has the VAE's output for each of `images_to_encode`. `mask` is 1 at each repainted latent."""
        return SamplingStart(draw_noise())

    def guide(self, predictions: "Tensor") -> "Tensor":
        """Applies classifier-free guidance: combines the CFG batch's predictions into one."""
        negative, positive = predictions.chunk(2)
        return self._architecture.guide(negative, positive, self._params.guidance_scale)

    def _init_latents(self, encoded: "Tensors", draw_noise: DrawNoise) -> "Tensor":
        if INIT_LATENTS in encoded:
            return encoded[INIT_LATENTS]
        return self._sample_latents(encoded[INIT_IMAGE], draw_noise)

    def _sample_latents(self, encoded: "Tensor", draw_noise: DrawNoise) -> "Tensor":
        """Samples latents from the distribution that the VAE's encoder gave."""
        if not self._architecture.vae_gives_distribution:
            return self._architecture.to_latents(encoded)
        mean, log_variance = encoded.chunk(2, dim=1)
        return self._architecture.to_latents(mean + (0.5 * log_variance.clamp(-30, 20)).exp() * draw_noise())


class ImageToImage(TextToImage):
    """Starts from the init image with noise added. With a mask, the rest of it is put back after each step."""

    @property
    def images_to_encode(self) -> tuple[str, ...]:
        return (INIT_IMAGE,)

    def start(self, encoded: "Tensors", mask: "Tensor | None", draw_noise: DrawNoise) -> SamplingStart:
        init_latents, noise = self._init_latents(encoded, draw_noise), draw_noise()
        if mask is None:
            return SamplingStart(noise, init_latents)
        # diffusers samples the masked image too, though this model never sees it.
        self._sample_latents(encoded[INIT_IMAGE], draw_noise)
        if self._params.strength == 1:
            return SamplingStart(noise, kept=(init_latents, mask))
        return SamplingStart(noise, init_latents, kept=(init_latents, mask))


class Inpainting(TextToImage):
    """For an inpainting model, which also sees the mask and the image outside it. With no mask, all is repainted."""

    @property
    def images_to_encode(self) -> tuple[str, ...]:
        if self._params.strength in (None, 1):
            return (MASKED_IMAGE,)
        return INIT_IMAGE, MASKED_IMAGE

    def start(self, encoded: "Tensors", mask: "Tensor | None", draw_noise: DrawNoise) -> SamplingStart:
        init_latents = None
        if INIT_IMAGE in self.images_to_encode:
            init_latents = self._init_latents(encoded, draw_noise)
        noise = draw_noise()
        masked = self._sample_latents(encoded[MASKED_IMAGE], draw_noise)
        if mask is None:
            mask = masked.new_ones(masked[:, :1].shape)
        return SamplingStart(noise, init_latents, extra_channels=(mask, masked))


class Editing(TextToImage):
    """InstructPix2Pix. Its CFG batch has three entries: neither image nor prompt, the image alone, and both."""

    @property
    def images_to_encode(self) -> tuple[str, ...]:
        return (INIT_IMAGE,)

    def start(self, encoded: "Tensors", mask: "Tensor | None", draw_noise: DrawNoise) -> SamplingStart:
        image_latents = encoded[INIT_IMAGE][:, : self._architecture.latent_channels].repeat(3, 1, 1, 1)
        image_latents[0].zero_()
        return SamplingStart(draw_noise(), extra_channels=(image_latents,))

    def guide(self, predictions: "Tensor") -> "Tensor":
        neither, image_only, both = predictions.chunk(3)
        params = self._params
        return (
            neither + params.guidance_scale * (both - image_only) + params.image_guidance_scale * (image_only - neither)
        )


def task_of(params: GenerationParams, architecture: Architecture) -> TextToImage:
    if architecture.denoiser_type == INSTRUCT:
        return Editing(params, architecture)
    if architecture.denoiser_type == INPAINTING:
        return Inpainting(params, architecture)
    if params.strength is None:
        return TextToImage(params, architecture)
    return ImageToImage(params, architecture)
