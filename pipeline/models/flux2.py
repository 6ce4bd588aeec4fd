"""FLUX.2 klein: a transformer that reads Qwen3's text, and looks at reference photos as further tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from ..spec.profiles import Shape
from .architecture import Shapes
from .transformer import DiffusionTransformer, Hidden, StoredDiffusionTransformer

if TYPE_CHECKING:
    from torch import Tensor

    from ..engines import Tensors
    from ..engines.device import Device
    from ..request.job import Job
    from ..request.params import GenerationParams

# The transformer takes these layers' outputs of the text encoder, side by side.
TEXT_LAYERS = (9, 18, 27)
# A token's position is its photo, row, column and place in the text.
_AXES = 4
# The distance between two photos on the first axis. The image that is drawn is at 0.
_PHOTO_SPACING = 10


class StoredFlux2(StoredDiffusionTransformer):
    """The keys that it adds to `manifest.json`."""

    is_distilled: bool


@dataclass(frozen=True, kw_only=True)
class Flux2(DiffusionTransformer):
    """Its latents are the VAE's, packed 2x2 and normalised. The VAE's graphs do that, as they hold the statistics."""

    kind: ClassVar[str] = "flux2"
    stored_schema: ClassVar[type] = StoredFlux2
    max_references: ClassVar[int] = 4
    vae_patch_size: ClassVar[int] = 2
    component_classes: ClassVar[dict[str, str]] = {
        "transformer": "diffusers.Flux2Transformer2DModel",
        "text_encoder": "transformers.Qwen3Model",
    }
    deep_layers: ClassVar[tuple[str, ...]] = (
        "transformer_blocks",
        "single_transformer_blocks",
        "single_stream_modulation",
    )

    # The base models are not, and take classifier-free guidance.
    is_distilled: bool

    @property
    def has_built_in_guidance(self) -> bool:
        return self.is_distilled

    @property
    def takes_guidance_scale(self) -> bool:
        return not self.is_distilled

    @property
    def vae_gives_distribution(self) -> bool:
        return False

    def schedule_options(self, params: "GenerationParams", scheduler_config: dict[str, Any]) -> dict[str, Any]:
        """Its shift depends on the number of steps too."""
        from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

        mu = compute_empirical_mu(params.area // self.side_multiple**2, params.steps)
        return super().schedule_options(params, scheduler_config) | {"mu": mu}

    def encode_pixels(self, vae: Any, pixels: "Tensor") -> "Tensor":
        from torch.nn.functional import pixel_unshuffle

        mean, deviation = _statistics(vae)
        return (pixel_unshuffle(vae.encode(pixels).latent_dist.mean, self.vae_patch_size) - mean) / deviation

    def decode_latents(self, vae: Any, latents: "Tensor") -> "Tensor":
        from torch.nn.functional import pixel_shuffle

        mean, deviation = _statistics(vae)
        return vae.decode(pixel_shuffle(latents * deviation + mean, self.vae_patch_size)).sample

    def text_shape(self) -> tuple[int, ...]:
        return self.prompts[0].length, self.text_width

    def encode_text(self, encoders: Sequence[Any], token_ids: Sequence["Tensor"]) -> "Tensor":
        import torch

        # The transformer reads the padding's outputs too, so what those attend to matters.
        mask = (token_ids[0] != self.prompts[0].pad_token).flip(1).cumsum(1).flip(1) > 0
        states = encoders[0](token_ids[0], mask, output_hidden_states=True, use_cache=False).hidden_states
        return torch.cat([states[layer] for layer in TEXT_LAYERS], dim=2)

    def conditioning_shapes(self, shape: Shape) -> Shapes:
        """A reference token is its latents and then its position. One more comes first, so that none is empty."""
        return {"text": self.text_shape(), "references": (1 + shape.reference_tokens, self.latent_channels + _AXES)}

    def denoiser_shape(self, inputs: "Tensors") -> Shape:
        return super().denoiser_shape(inputs)._replace(reference_tokens=inputs["references"].shape[1] - 1)

    def conditioning(self, job: "Job", encoded: "Tensor", device: "Device") -> "Tensors":
        return {"text": self.to_cfg_batch(encoded, job.params)}

    def reference_inputs(self, references: Sequence["Tensor"], batch_size: int, device: "Device") -> "Tensors":
        import torch

        tokens = [torch.zeros((1, self.latent_channels + _AXES), device=device.torch_device)]
        for number, latents in enumerate(references, 1):
            tokens.append(torch.cat([latents[0].flatten(1).T, _positions(latents, number * _PHOTO_SPACING)], dim=1))
        return {"references": torch.cat(tokens).expand(batch_size, -1, -1)}

    def first_block(self, model: Any, inputs: "Tensors", dtype: Any) -> Hidden:
        import torch
        from diffusers.models.embeddings import get_timestep_embedding
        from torch.nn.functional import pad

        from .transformer_modules import rotary_embedding

        sample, references, channels = inputs["sample"], inputs["references"], self.latent_channels
        # diffusers would round the timestep to `dtype` first, and bf16 has only every fourth number near 1000.
        waves = get_timestep_embedding(inputs["timestep"][:, 0], model.config.timestep_guidance_channels, True, 0)
        time = model.time_guidance_embed.timestep_embedder(waves.to(dtype))
        text = model.context_embedder(inputs["text"].to(dtype))
        # Flipped, so that the placeholder comes last and can be cut off. Only their positions order the tokens.
        references = references.flip(1)
        image = model.x_embedder(torch.cat([sample.flatten(2).mT, references[..., :channels]], dim=1)[:, :-1].to(dtype))
        in_text = pad(torch.arange(text.shape[1], device=text.device).float()[:, None], (_AXES - 1, 0))
        # Images share a call only if their references have the same sizes.
        positions = torch.cat([in_text, _positions(sample, 0), references[0, :, channels:]])[:-1]
        rotary = rotary_embedding(positions, model.pos_embed.axes_dim, model.pos_embed.theta)
        modulations = model.double_stream_modulation_img(time), model.double_stream_modulation_txt(time)
        text, image = model.transformer_blocks[0](image, text, *modulations, rotary)
        return Hidden(image, time, (text, modulations, rotary))

    def deep_blocks(self, model: Any, hidden: Hidden, inputs: "Tensors") -> "Tensor":
        import torch

        image, time, (text, modulations, rotary) = hidden
        for block in model.transformer_blocks[1:]:
            text, image = block(image, text, *modulations, rotary)
        joined, modulation = torch.cat([text, image], dim=1), model.single_stream_modulation(time)
        for block in model.single_transformer_blocks:
            joined = block(joined, None, modulation, rotary)
        return joined[:, text.shape[1] :]

    def output_layer(self, model: Any, patches: "Tensor", time: "Tensor", like: "Tensor") -> "Tensor":
        return model.proj_out(model.norm_out(patches, time)).float().mT.reshape(like.shape)


def _statistics(vae: Any) -> tuple["Tensor", "Tensor"]:
    """Returns the mean and the standard deviation of each channel of the packed latents."""
    return vae.bn.running_mean[:, None, None], (vae.bn.running_var + vae.config.batch_norm_eps).sqrt()[:, None, None]


def _positions(latents: "Tensor", photo: int) -> "Tensor":
    from torch.nn.functional import pad

    from .transformer_modules import patch_positions

    return pad(pad(patch_positions(latents, 1), (1, 0), value=photo), (0, 1))


ARCHITECTURE = Flux2
