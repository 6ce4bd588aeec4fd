"""Stable Diffusion 3 and 3.5: joint attention over the image and the text of two CLIPs and, optionally, T5."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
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

T5_LENGTH = 256


class StoredStableDiffusion3(StoredDiffusionTransformer):
    """The keys that it adds to `manifest.json`."""

    pooled_width: int
    position_count: int


@dataclass(frozen=True, kw_only=True)
class StableDiffusion3(DiffusionTransformer):
    """Without T5, the model expects 256 tokens of zeros in its place.

    Equal tokens stay equal through every block, so only one is computed, and attention sees it repeated. The further
    chunks of a long prompt take the place of some repeats.
    """

    kind: ClassVar[str] = "sd3"
    stored_schema: ClassVar[type] = StoredStableDiffusion3
    # Its transformer was trained in fp16, so export measures whether that is safe.
    bf16_graphs: ClassVar[tuple[str, ...]] = ("text_encoder",)
    component_classes: ClassVar[dict[str, str]] = {
        "transformer": "diffusers.SD3Transformer2DModel",
        "text_encoder": "transformers.CLIPTextModelWithProjection",
        "text_encoder_2": "transformers.CLIPTextModelWithProjection",
        "text_encoder_3": "transformers.T5EncoderModel",
    }
    deep_layers: ClassVar[tuple[str, ...]] = ("transformer_blocks",)

    # Of the two CLIPs' embeddings of a whole prompt, side by side.
    pooled_width: int
    # The side, in patches, of its table of position embeddings.
    position_count: int

    @property
    def has_t5(self) -> bool:
        return len(self.prompts) == 3

    @property
    def clip_length(self) -> int:
        return self.prompts[0].length

    @property
    def most_text_chunks(self) -> int:
        return 1 if self.has_t5 else 1 + (T5_LENGTH - 1) // self.clip_length

    @property
    def longest_side(self) -> int:
        return self.position_count * self.side_multiple

    def schedule_options(self, params: "GenerationParams", scheduler_config: dict[str, Any]) -> dict[str, Any]:
        """It takes the scheduler's own noise levels."""
        return {"mu": super().schedule_options(params, scheduler_config)["mu"]}

    def text_shape(self) -> tuple[int, ...]:
        return self.clip_length + T5_LENGTH * self.has_t5 + 1, max(self.text_width, self.pooled_width)

    def encode_text(self, encoders: Sequence[Any], token_ids: Sequence["Tensor"]) -> "Tensor":
        import torch
        from torch.nn.functional import pad

        from .transformer_modules import with_pooled

        clips = [encoders[index](token_ids[index], output_hidden_states=True) for index in range(2)]
        parts = [torch.cat([clip.hidden_states[-2] for clip in clips], dim=2)]
        if self.has_t5:
            parts.append(encoders[2](token_ids[2])[0])
        text = torch.cat([pad(part, (0, self.text_shape()[1] - part.shape[2])) for part in parts], dim=1)
        return with_pooled(text, torch.cat([clip.text_embeds for clip in clips], dim=1))

    def conditioning_shapes(self, shape: Shape) -> Shapes:
        tokens = self.clip_length + T5_LENGTH if self.has_t5 else shape.text_chunks * self.clip_length + 1
        return {"text": (tokens, self.text_width), "pooled": (self.pooled_width,)}

    def denoiser_shape(self, inputs: "Tensors") -> Shape:
        chunks = 1 if self.has_t5 else inputs["text"].shape[1] // self.clip_length
        return super().denoiser_shape(inputs)._replace(text_chunks=chunks)

    def conditioning(self, job: "Job", encoded: "Tensor", device: "Device") -> "Tensors":
        from torch.nn.functional import pad

        by_prompt = encoded.unflatten(0, (-1, job.text_chunks))
        text = by_prompt[:, :, :-1, : self.text_width].flatten(1, 2)
        if not self.has_t5:
            text = pad(text, (0, 0, 0, 1))
        # The first chunk's pooled embedding stands for the whole prompt.
        pooled = by_prompt[:, 0, -1, : self.pooled_width]
        return {"text": self.to_cfg_batch(text, job.params), "pooled": self.to_cfg_batch(pooled, job.params)}

    def first_block(self, model: Any, inputs: "Tensors", dtype: Any) -> Hidden:
        patches = model.pos_embed.proj(inputs["sample"].to(dtype))
        image = patches.flatten(2).mT.contiguous() + self._position_embeddings(model, patches).to(dtype)
        time = model.time_text_embed(inputs["timestep"][:, 0], inputs["pooled"].to(dtype))
        text = model.context_embedder(inputs["text"].to(dtype))
        image, text = self._run_blocks(model.transformer_blocks[:1], image, text, time)
        return Hidden(image, time, (text,))

    def deep_blocks(self, model: Any, hidden: Hidden, inputs: "Tensors") -> "Tensor":
        return self._run_blocks(model.transformer_blocks[1:], hidden.image, hidden.rest[0], hidden.time)[0]

    def output_layer(self, model: Any, patches: "Tensor", time: "Tensor", like: "Tensor") -> "Tensor":
        from .transformer_modules import from_patches

        return from_patches(model.proj_out(model.norm_out(patches, time)), like, self.patch_size, channels_last=True)

    def _position_embeddings(self, model: Any, patches: "Tensor") -> "Tensor":
        """Cuts the image's size from the middle of the model's table."""
        import torch

        count = self.position_count
        rows, columns = (
            (torch.arange(side, device=patches.device) + (count - side) // 2).clamp(0, count - 1)
            for side in patches.shape[2:]
        )
        return model.pos_embed.pos_embed.index_select(1, (rows[:, None] * count + columns).flatten())

    def _run_blocks(self, blocks: Any, image: "Tensor", text: "Tensor", time: "Tensor") -> tuple["Tensor", "Tensor"]:
        for block in blocks:
            with self._repeating_last_token(block.attn):
                text, image = block(image, text, time)
        return image, text

    @contextmanager
    def _repeating_last_token(self, attention: Any) -> Iterator[None]:
        """Without T5, makes the text's keys and values as many as the model was trained with."""
        import torch

        def repeat(layer: Any, arguments: Any, tokens: "Tensor") -> "Tensor":
            indices = torch.arange(self.clip_length + T5_LENGTH, device=tokens.device)
            return tokens.index_select(1, indices.clamp(max=tokens.shape[1] - 1))

        with ExitStack() as hooks:
            if not self.has_t5:
                # They are added at each call, so that they come after those of the request's LoRAs.
                for layer in (attention.add_k_proj, attention.add_v_proj):
                    hooks.enter_context(layer.register_forward_hook(repeat))
            yield


ARCHITECTURE = StableDiffusion3
