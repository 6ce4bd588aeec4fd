"""The models of a pipeline: what each computes, and sample inputs for it."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..pipeline.batches import Tensors
from ..pipeline.models.architecture import Architecture
from ..pipeline.spec.graph_inputs import input_shapes, sample_inputs
from ..pipeline.spec.profiles import Shape
from .sources.loading import load_part
from .sources.lora import fuse_loras
from .sources.source import TEXT_ENCODERS, Source
from .sources.vocabulary import add_vectors, load_vocabulary

_STRAINING_SHAPE = Shape(rows=2, latent_height=16, latent_width=16, text_chunks=1)
_OTHER_SHAPE = Shape(rows=3, latent_height=8, latent_width=8, text_chunks=2)


class Graph(nn.Module):
    """A model cut down to what Triton calls: tensors in, one tensor out, in fp32 whatever it computes in."""

    name: ClassVar[str]
    # Those that the source has are loaded: the first as `model`, and any other as `second`.
    components: ClassVar[tuple[str, ...]]
    # Whether its makers say that it fails in fp16.
    needs_fp32 = False

    def __init__(self, source: Source, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        loaded = [self._load(name, source) for name in self.components if name in source.parts]
        self.model, self.second = loaded[0], loaded[1] if len(loaded) > 1 else None
        self.eval()

    @property
    def dynamic_axes(self) -> dict[str, list[int]]:
        """Each input, and which of its axes vary."""
        one, other = (input_shapes(self.name, shape, self.architecture) for shape in (_STRAINING_SHAPE, _OTHER_SHAPE))
        return {name: [axis for axis, side in enumerate(one[name]) if side != other[name][axis]] for name in one}

    def sample_inputs(self, shape: Shape) -> tuple[Tensor, ...]:
        return tuple(map(torch.from_numpy, sample_inputs(self.name, shape, self.architecture).values()))

    def compute(self, *inputs: Tensor) -> Tensors:
        """What its graph must give."""
        return {"output": self(*inputs).numpy()}

    def straining_inputs(self) -> list[tuple[Tensor, ...]]:
        """Inputs on which the model's numbers grow about as large as they will in use."""
        return [self.sample_inputs(_STRAINING_SHAPE)]

    def _load(self, component: str, source: Source) -> Any:
        model = load_part(component, source.parts[component])
        fuse_loras(model, component, source)
        return model


class TextEncoder(Graph):
    name = "text_encoder"
    components = TEXT_ENCODERS

    def __init__(self, source: Source, architecture: Architecture) -> None:
        super().__init__(source, architecture)
        # SDXL reads the last layer but one, and leaves out the final norm.
        self._layers_skipped = max(source.clip_skip, 2 if self.second else 1) - 1
        layers = self.model.encoder.layers
        self.model.encoder.layers = layers[: len(layers) - self._layers_skipped]
        if self.second:
            self.model.final_layer_norm = nn.Identity()

    def forward(self, token_ids: Tensor) -> Tensor:
        if not self.second:
            return self.model(token_ids)[0].float()
        first_ids, second_ids = token_ids.chunk(2, dim=1)
        states: list[Tensor] = []
        first_skipped = self.second.text_model.encoder.layers[-self._layers_skipped]
        with first_skipped.register_forward_pre_hook(lambda _, args: states.append(args[0])):
            pooled = self.second(second_ids)[0]
        text = torch.cat([self.model(first_ids)[0], states[0]], dim=2)
        return torch.cat([text, functional.pad(pooled, (0, text.shape[2] - pooled.shape[1]))[:, None]], dim=1).float()

    def _load(self, component: str, source: Source) -> Any:
        model = super()._load(component, source)
        add_vectors(model.get_input_embeddings(), load_vocabulary(source, component).new_vectors)
        return model


class Unet(Graph):
    name = "unet"
    components: ClassVar[tuple[str, ...]] = ("unet",)

    def forward(self, sample: Tensor, timestep: Tensor, text: Tensor, *others: Tensor) -> Tensor:
        dtype, widths = self.model.dtype, self.architecture.condition_widths
        # The timestep stays fp32 until it is embedded: near 1000, fp16 has only halves.
        shared = {"timestep": timestep[:, 0], "encoder_hidden_states": text.to(dtype), "return_dict": False}
        own, sample = {}, sample.to(dtype)
        if any(widths):
            pooled, sizes, guidance = (others[0][:, sum(widths[:n]) : sum(widths[: n + 1])] for n in range(3))
            if self.architecture.pooled_width:
                shared["added_cond_kwargs"] = {"text_embeds": pooled, "time_ids": sizes}
            if self.architecture.guidance_width:
                own["timestep_cond"] = guidance.to(dtype)
        if self.second:
            control, scale = (others[-2].float() / 255).to(dtype), others[-1].to(dtype)[:, :, None, None]
            latents = sample[:, : self.architecture.latent_channels]
            down, middle = self.second(latents, controlnet_cond=control, conditioning_scale=scale, **shared)
            own |= {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        return self.model(sample, **shared, **own)[0].float()

    def compute(self, *inputs: Tensor) -> Tensors:
        joined = []
        with self.model.up_blocks[-1].resnets[-1].register_forward_pre_hook(lambda _, args: joined.append(args[0])):
            outputs = super().compute(*inputs)
        return {**outputs, "features": joined[0][:, : self.architecture.feature_channels].contiguous().numpy()}


class ControlledUnet(Unet):
    """One graph, so that the ControlNet's dozen large outputs never leave the device."""

    name = "unet_control"
    components = ("unet", "controlnet")


class _Vae(Graph):
    components = ("vae",)

    def __init__(self, source: Source, architecture: Architecture) -> None:
        super().__init__(source, architecture)
        # Every full VAE says this unless it was mended for fp16, but only SDXL's pipelines heed it.
        self.needs_fp32 = bool(architecture.pooled_width and self.model.config.force_upcast)


class VaeEncoder(_Vae):
    name = "vae_encoder"

    def forward(self, pixels: Tensor) -> Tensor:
        encoded = self.model.encode(pixels.to(self.model.dtype))
        return (encoded.latents if self.architecture.has_tiny_vae else encoded.latent_dist.parameters).float()

    def straining_inputs(self) -> list[tuple[Tensor, ...]]:
        """Noise, then plain white and plain black."""
        (noise,) = self.sample_inputs(_STRAINING_SHAPE)
        return [(noise,), (torch.ones_like(noise[:1]),), (-torch.ones_like(noise[:1]),)]


class VaeDecoder(_Vae):
    name = "vae_decoder"

    def forward(self, latents: Tensor) -> Tensor:
        return self.model.decode(latents.to(self.model.dtype), return_dict=False)[0].float()


class SafetyChecker(Graph):
    name = "safety_checker"
    components = ("safety_checker",)

    def forward(self, pixels: Tensor) -> Tensor:
        model = self.model
        picture = model.visual_projection(model.vision_model(pixels.to(model.dtype))[1]).float()
        concepts = torch.cat([model.special_care_embeds, model.concept_embeds]).float()
        thresholds = torch.cat([model.special_care_embeds_weights, model.concept_embeds_weights]).float()
        return functional.normalize(picture) @ functional.normalize(concepts).T - thresholds


GRAPH_CLASSES = {each.name: each for each in (TextEncoder, Unet, ControlledUnet, VaeEncoder, VaeDecoder, SafetyChecker)}
