"""Z-Image and Z-Image Turbo: one stream of blocks over the image and just as many of Qwen3's tokens as a prompt has."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ..spec.profiles import Shape
from .architecture import Shapes
from .transformer import DiffusionTransformer, Hidden, Rotary

if TYPE_CHECKING:
    from torch import Tensor

    from ..engines import Tensors
    from ..engines.device import Device
    from ..request.job import Job

# The model pads the image and the text each to a multiple of this, with learnt tokens that it attends to.
_TOKEN_MULTIPLE = 32


@dataclass(frozen=True, kw_only=True)
class ZImage(DiffusionTransformer):
    """To its transformer, a chunk of text is 32 tokens. Those past a prompt's own are masked."""

    kind: ClassVar[str] = "zimage"
    component_classes: ClassVar[dict[str, str]] = {
        "transformer": "diffusers.ZImageTransformer2DModel",
        "text_encoder": "transformers.Qwen3Model",
    }
    deep_layers: ClassVar[tuple[str, ...]] = ("noise_refiner", "cap_embedder", "context_refiner", "layers")
    first_block_name: ClassVar[str] = "noise_refiner.0"

    @property
    def most_denoiser_chunks(self) -> int:
        return self.prompts[0].length // _TOKEN_MULTIPLE

    def guide(self, negative: "Tensor", positive: "Tensor", scale: float) -> "Tensor":
        """Its makers count the scale from the prompt's prediction, and not from the negative's."""
        return positive + scale * (positive - negative)

    def text_shape(self) -> tuple[int, ...]:
        return self.prompts[0].length, self.text_width

    def encode_text(self, encoders: Sequence[Any], token_ids: Sequence["Tensor"]) -> "Tensor":
        # The padding comes last and is never used, so a causal model needs no mask for it.
        return encoders[0](token_ids[0], output_hidden_states=True, use_cache=False).hidden_states[-2]

    def conditioning_shapes(self, shape: Shape) -> Shapes:
        return {"text": (shape.text_chunks * _TOKEN_MULTIPLE, self.text_width), "prompt_length": (1,)}

    def denoiser_shape(self, inputs: "Tensors") -> Shape:
        return super().denoiser_shape(inputs)._replace(text_chunks=inputs["text"].shape[1] // _TOKEN_MULTIPLE)

    def conditioning(self, job: "Job", encoded: "Tensor", device: "Device") -> "Tensors":
        assert job.token_ids is not None
        padding = (job.token_ids[..., ::-1] != self.prompts[0].pad_token).argmax(axis=2)
        lengths = self.prompts[0].length - padding
        inputs = {
            "text": encoded[:, : _padded(lengths.max())],
            "prompt_length": device.upload(lengths.astype(np.float32)),
        }
        return {name: self.to_cfg_batch(tensor, job.params) for name, tensor in inputs.items()}

    def adapt_transformer(self, model: Any) -> None:
        for block in (*model.noise_refiner, *model.context_refiner, *model.layers):
            block.attention.set_processor(_RealRotaryAttention())

    def first_block(self, model: Any, inputs: "Tensors", dtype: Any) -> Hidden:
        import torch

        from .transformer_modules import patch_positions, to_patches

        # To this model, time runs from 0 at pure noise to 1 at the image.
        time = model.t_embedder((1 - inputs["timestep"][:, 0] / 1000) * model.t_scale)
        patches = to_patches(inputs["sample"], self.patch_size, channels_last=True)
        count = patches.shape[1]
        indices = torch.arange(_padded(count), device=patches.device)
        is_patch, nearest = (indices < count)[:, None], indices.clamp(max=count - 1)
        embedded = model.all_x_embedder[f"{self.patch_size}-1"](patches.index_select(1, nearest).to(dtype))
        image = torch.where(is_patch, embedded, model.x_pad_token)
        # On the first axis the image follows its own prompt. Its padding is at 0 on every axis.
        after_text = (_padded(_prompt_lengths(inputs)) + 1).float()[:, None].expand(-1, indices.shape[0], 1)
        in_image = patch_positions(inputs["sample"], self.patch_size).index_select(0, nearest)
        positions = torch.cat([after_text, in_image.expand(image.shape[0], -1, -1)], dim=2) * is_patch.float()
        rotary = _rotary(model, positions)
        return Hidden(model.noise_refiner[0](image, None, rotary, time), time, (rotary,))

    def deep_blocks(self, model: Any, hidden: Hidden, inputs: "Tensors") -> "Tensor":
        import torch
        from torch.nn.functional import pad

        image, time, (image_rotary,) = hidden
        for block in model.noise_refiner[1:]:
            image = block(image, None, image_rotary, time)

        lengths, indices = _prompt_lengths(inputs), torch.arange(inputs["text"].shape[1], device=image.device)
        embedded = model.cap_embedder(inputs["text"].to(image.dtype))
        text = torch.where((indices < lengths)[..., None], embedded, model.cap_pad_token)
        text_mask = indices < _padded(lengths)
        text_rotary = _rotary(model, pad((indices + 1).float()[:, None], (0, 2)).expand(image.shape[0], -1, -1))
        for block in model.context_refiner:
            text = block(text, text_mask, text_rotary)

        joined = torch.cat([image, text], dim=1)
        mask = torch.arange(joined.shape[1], device=image.device) < image.shape[1] + _padded(lengths)
        rotary = tuple(torch.cat(pair, dim=1) for pair in zip(image_rotary, text_rotary, strict=True))
        for block in model.layers:
            joined = block(joined, mask, rotary, time)
        return joined

    def output_layer(self, model: Any, patches: "Tensor", time: "Tensor", like: "Tensor") -> "Tensor":
        from .transformer_modules import from_patches

        flow = model.all_final_layer[f"{self.patch_size}-1"](patches, time)
        # Its time runs the other way from the scheduler's, and so does its flow.
        return -from_patches(flow, like, self.patch_size, channels_last=True)


class _RealRotaryAttention:
    """The attention of Z-Image's blocks. diffusers' own rotates with complex numbers, which ONNX lacks."""

    def __call__(
        self, attn: Any, tokens: "Tensor", encoder_hidden_states: None, attention_mask: Any, freqs_cis: Rotary
    ) -> "Tensor":
        import torch

        query, key, value = (each(tokens).unflatten(2, (attn.heads, -1)) for each in (attn.to_q, attn.to_k, attn.to_v))
        if attn.norm_q is not None:
            query, key = attn.norm_q(query), attn.norm_k(key)
        cos, sin = (each[:, :, None] for each in freqs_cis)

        def rotate(heads: "Tensor") -> "Tensor":
            even, odd = heads.unflatten(3, (-1, 2)).unbind(4)
            turned = torch.stack([-odd, even], dim=4).flatten(3)
            return (heads.float() * cos + turned.float() * sin).to(heads.dtype)

        if attention_mask is not None:
            attention_mask = attention_mask[:, None, None]
        by_head = (each.transpose(1, 2) for each in (rotate(query), rotate(key), value))
        attended = torch.nn.functional.scaled_dot_product_attention(*by_head, attn_mask=attention_mask)
        return attn.to_out[0](attended.transpose(1, 2).flatten(2))


def _padded(count: Any) -> Any:
    return (count + _TOKEN_MULTIPLE - 1) // _TOKEN_MULTIPLE * _TOKEN_MULTIPLE


def _prompt_lengths(inputs: "Tensors") -> "Tensor":
    # Stock Triton warms a graph up with zeros.
    return inputs["prompt_length"].clamp(min=1).long()


def _rotary(model: Any, positions: "Tensor") -> Rotary:
    from .transformer_modules import rotary_embedding

    return rotary_embedding(positions, model.axes_dims, model.rope_theta)


ARCHITECTURE = ZImage
