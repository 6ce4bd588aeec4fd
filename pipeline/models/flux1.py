"""FLUX.1 schnell and dev: blocks with a stream each for the image and T5's text, and then blocks that join them."""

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


class StoredFlux1(StoredDiffusionTransformer):
    """The keys that it adds to `manifest.json`."""

    pooled_width: int
    embeds_guidance: bool


@dataclass(frozen=True, kw_only=True)
class Flux1(DiffusionTransformer):
    """It is the shortest example of a diffusion transformer."""

    kind: ClassVar[str] = "flux1"
    stored_schema: ClassVar[type] = StoredFlux1
    component_classes: ClassVar[dict[str, str]] = {
        "transformer": "diffusers.FluxTransformer2DModel",
        "text_encoder": "transformers.CLIPTextModel",
        "text_encoder_2": "transformers.T5EncoderModel",
    }
    deep_layers: ClassVar[tuple[str, ...]] = ("transformer_blocks", "single_transformer_blocks")

    # Of CLIP's embedding of a whole prompt, which is all that the model takes from CLIP.
    pooled_width: int
    # dev is told the guidance scale, and schnell has none.
    embeds_guidance: bool

    @property
    def has_built_in_guidance(self) -> bool:
        return True

    @property
    def takes_guidance_scale(self) -> bool:
        return self.embeds_guidance

    def text_shape(self) -> tuple[int, ...]:
        return self.prompts[1].length + 1, max(self.text_width, self.pooled_width)

    def encode_text(self, encoders: Sequence[Any], token_ids: Sequence["Tensor"]) -> "Tensor":
        from torch.nn.functional import pad

        from .transformer_modules import with_pooled

        text = pad(encoders[1](token_ids[1])[0], (0, self.text_shape()[1] - self.text_width))
        return with_pooled(text, encoders[0](token_ids[0]).pooler_output)

    def conditioning_shapes(self, shape: Shape) -> Shapes:
        shapes: Shapes = {"text": (self.prompts[1].length, self.text_width), "pooled": (self.pooled_width,)}
        if self.embeds_guidance:
            shapes["guidance"] = (1,)
        return shapes

    def conditioning(self, job: "Job", encoded: "Tensor", device: "Device") -> "Tensors":
        inputs = {"text": encoded[:, :-1, : self.text_width], "pooled": encoded[:, -1, : self.pooled_width]}
        if self.embeds_guidance:
            inputs["guidance"] = encoded.new_full((1, 1), job.params.guidance_scale)
        return inputs

    def first_block(self, model: Any, inputs: "Tensors", dtype: Any) -> Hidden:
        from torch.nn.functional import pad

        from .transformer_modules import patch_positions, rotary_embedding, to_patches

        scalars = [inputs["timestep"][:, 0]]
        if self.embeds_guidance:
            scalars.append(1000 * inputs["guidance"][:, 0])
        time = model.time_text_embed(*scalars, inputs["pooled"].to(dtype))
        image = model.x_embedder(to_patches(inputs["sample"], self.patch_size, channels_last=False).to(dtype))
        text = model.context_embedder(inputs["text"].to(dtype))
        # The text comes first, all at position 0, and so does an axis that is always 0.
        positions = pad(patch_positions(inputs["sample"], self.patch_size), (1, 0, text.shape[1], 0))
        rotary = rotary_embedding(positions, model.pos_embed.axes_dim, model.pos_embed.theta)
        text, image = model.transformer_blocks[0](image, text, time, rotary)
        return Hidden(image, time, (text, rotary))

    def deep_blocks(self, model: Any, hidden: Hidden, inputs: "Tensors") -> "Tensor":
        image, time, (text, rotary) = hidden
        for block in (*model.transformer_blocks[1:], *model.single_transformer_blocks):
            text, image = block(image, text, time, rotary)
        return image

    def output_layer(self, model: Any, patches: "Tensor", time: "Tensor", like: "Tensor") -> "Tensor":
        from .transformer_modules import from_patches

        return from_patches(model.proj_out(model.norm_out(patches, time)), like, self.patch_size, channels_last=False)


ARCHITECTURE = Flux1
