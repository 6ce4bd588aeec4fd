"""Replaces some of diffusers' layers with equivalent ones that export better."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...pipeline.models.modules import GraphModule
from ...pipeline.models.transformer_modules import Transformer
from ..passes.lora_inputs import MARKER, MARKER_DOMAIN


class _FusedAttention:
    """Attention as ONNX Runtime's fused operator; it can be traced but not run.

    Written out as two products and a softmax, SD 1.5's attention at 1024 px holds 17 GB of scores.
    The fused operator works through them a block at a time.
    """

    def __call__(
        self,
        attn: Attention,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        temb: Tensor | None = None,
    ) -> Tensor:
        spatial = hidden_states.ndim == 4  # The VAE passes a feature map, the UNet a sequence.
        tokens = hidden_states
        if attn.group_norm is not None:
            tokens = attn.group_norm(tokens)
        if spatial:
            tokens = tokens.flatten(2).transpose(1, 2)
        context = tokens if encoder_hidden_states is None else encoder_hidden_states
        # SD 2.1's scores overflow fp16.
        dtype = torch.float32 if attn.upcast_attention else tokens.dtype
        query = attn.to_q(tokens).to(dtype)
        attended = torch.onnx.ops.symbolic(
            "com.microsoft::MultiHeadAttention",
            (query, attn.to_k(context).to(dtype), attn.to_v(context).to(dtype)),
            {"num_heads": attn.heads},
            dtype=query.dtype,
            shape=query.shape,
            version=1,
        )
        output = attn.to_out[0](attended.to(tokens.dtype))
        if spatial:
            output = output.transpose(1, 2).reshape(hidden_states.shape)
        if attn.residual_connection:
            output = output + hidden_states
        if attn.rescale_output_factor != 1:
            output = output / attn.rescale_output_factor
        return output


class _DoubleAndCrop(nn.Module):
    """An upsampler that doubles and then crops, which equals nearest resizing to 2n or 2n - 1.

    The exporter can't trace the general resize.
    """

    def __init__(self, upsampler: Upsample2D) -> None:
        super().__init__()
        self.conv = upsampler.conv

    def forward(self, hidden_states: Tensor, output_size: torch.Size | None = None) -> Tensor:
        doubled = functional.interpolate(hidden_states, scale_factor=2.0, mode="nearest")
        if output_size is not None:
            doubled = doubled[:, :, : output_size[0], : output_size[1]]
        return self.conv(doubled)


class _FusedDotProductAttention(TorchFunctionMode):
    """Within this context, PyTorch's attention function is traced as ONNX Runtime's fused operator.

    Each transformer prepares its queries and keys in its own way, and all of them end in this function.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is functional.scaled_dot_product_attention:
            function = self._attend
        return function(*args, **(kwargs or {}))

    @staticmethod
    def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
        """A mask is [batch, 1, 1, keys]."""
        assert not any(options.values()), options
        inputs: list[Tensor | None] = [each.transpose(1, 2).flatten(2) for each in (query, key, value)]
        if attn_mask is not None:
            inputs += [None, attn_mask.flatten(1).int()]
        batch_size, heads, tokens, head_size = query.shape
        attended = torch.onnx.ops.symbolic(
            "com.microsoft::MultiHeadAttention",
            inputs,
            {"num_heads": heads},
            dtype=query.dtype,
            shape=(batch_size, tokens, heads * head_size),
            version=1,
        )
        return attended.unflatten(2, (heads, head_size)).transpose(1, 2)


def rewrite_for_export(model: nn.Module) -> None:
    """Replaces the model's attention and upsampling layers, in place."""
    if isinstance(model, Transformer):
        forward = model.forward

        def with_fused_attention(*tensors: Tensor) -> Any:
            with _FusedDotProductAttention():
                return forward(*tensors)

        model.forward = with_fused_attention  # type: ignore[method-assign]
        return
    for module in list(model.modules()):
        if isinstance(module, Attention):
            module.set_processor(_FusedAttention())
        for name, child in module.named_children():
            if isinstance(child, Upsample2D):
                setattr(module, name, _DoubleAndCrop(child))


def mark_lora_layers(graph: GraphModule) -> None:
    """Has each layer that takes LoRAs leave a marker in the trace, for `add_lora_inputs` to replace."""
    for name, (module, _) in graph.lora_layers.items():
        attributes: dict[str, str | int] = {"layer": name}
        if isinstance(module, nn.Conv2d):
            attributes |= {"stride": module.stride[0], "padding": int(module.padding[0])}
        module.register_forward_hook(partial(_mark, attributes))


def _mark(attributes: dict[str, str | int], _: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{MARKER_DOMAIN}::{MARKER}",
        (arguments[0], output),
        dict(attributes),
        dtype=output.dtype,
        shape=output.shape,
        version=1,
    )
