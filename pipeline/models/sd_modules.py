"""The text encoder and the UNets of Stable Diffusion and SDXL, in PyTorch."""

from collections.abc import Sequence
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from ..engines import OUTPUT, Tensors
from .modules import GraphModule, SafetyChecker, VaeDecoder, VaeEncoder, vae_class


class TextEncoder(GraphModule):
    """CLIP, or SDXL's two CLIPs. The first model is cut off at the layer that is read."""

    def __init__(self, name: str, architecture: Any, model: Any, second: Any = None) -> None:
        super().__init__(name, architecture, model, second)
        # SDXL reads the last layer but one, and leaves out the final norm.
        self._layers_skipped = max(architecture.clip_skip, 2 if self.second else 1) - 1
        self.model.encoder.layers = self.model.encoder.layers[: model.config.num_hidden_layers - self._layers_skipped]
        if self.second:
            self.model.final_layer_norm = nn.Identity()

    def forward(self, token_ids: Tensor) -> Tensor:
        if not self.second:
            return self.model(token_ids)[0].float()
        first_ids, second_ids = token_ids.chunk(2, dim=1)
        states: list[Tensor] = []
        first_skipped = self.second.text_model.encoder.layers[-self._layers_skipped]
        with first_skipped.register_forward_pre_hook(lambda _, args: states.append(args[0])):
            last_states = self.second.text_model(second_ids)[0]
        pooled = self.second.text_projection(self._at_first_end(last_states, second_ids))
        text = torch.cat([self.model(first_ids)[0], states[0]], dim=2)
        return torch.cat([text, functional.pad(pooled, (0, text.shape[2] - pooled.shape[1]))[:, None]], dim=1).float()

    def _at_first_end(self, states: Tensor, token_ids: Tensor) -> Tensor:
        """Pools at the first end token. CLIP takes the largest id for that, but a textual inversion's is larger."""
        own_ids = torch.where(token_ids > self.architecture.end_token, 0, token_ids)
        return states[torch.arange(states.shape[0], device=states.device), own_ids.int().argmax(dim=1)]


class Unet(GraphModule):
    """The UNet. With a ControlNet as `second` the two are one graph, so its dozen large outputs stay inside."""

    def forward(self, sample: Tensor, timestep: Tensor, text: Tensor, *others: Tensor) -> Tensor:
        sample, (shared, own) = sample.to(self.model.dtype), self._arguments(timestep, text, others)
        if self.second:
            control, scale = self._control(*others[-2:])
            latents = sample[:, : self.architecture.latent_channels]
            down, middle = self.second(latents, controlnet_cond=control, conditioning_scale=scale, **shared)
            own |= {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        return self.model(sample, **shared, **own)[0].float()

    def compute(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        if "features" not in outputs:
            return super().compute(inputs)
        joined = []
        with self.model.up_blocks[-1].resnets[-1].register_forward_pre_hook(lambda _, args: joined.append(args[0])):
            results = super().compute(inputs)
        return {**results, "features": joined[0][:, : self.architecture.feature_channels].float()}

    def _arguments(self, timestep: Tensor, text: Tensor, others: Sequence[Tensor]) -> tuple[dict, dict]:
        """Returns the keyword arguments that the UNet and a ControlNet both take, and those for the UNet alone."""
        dtype, widths = self.model.dtype, self.architecture.condition_widths
        # The timestep stays fp32 until it is embedded: near 1000, fp16 has only halves.
        shared = {"timestep": timestep[:, 0], "encoder_hidden_states": text.to(dtype), "return_dict": False}
        own = {}
        if any(widths):
            pooled, sizes, guidance = (others[0][:, sum(widths[:n]) : sum(widths[: n + 1])] for n in range(3))
            if widths[0]:
                shared["added_cond_kwargs"] = {"text_embeds": pooled, "time_ids": sizes}
            if widths[2]:
                own["timestep_cond"] = guidance.to(dtype)
        return shared, own

    def _control(self, pixels: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        dtype = self.model.dtype
        return (pixels.float() / 255).to(dtype), scale.to(dtype)[:, :, None, None]


class CachedUnet(Unet):
    """The UNet's first convolution and last layer, around the deep features of an earlier step (DeepCache)."""

    def forward(self, sample: Tensor, timestep: Tensor, text: Tensor, *others: Tensor) -> Tensor:
        unet, sample = self.model, sample.to(self.model.dtype)
        shared, own = self._arguments(timestep, text, others)
        embedding = unet.time_embedding(unet.get_time_embed(sample, shared["timestep"]), own.get("timestep_cond"))
        added = unet.get_aug_embed(embedding, shared["encoder_hidden_states"], shared.get("added_cond_kwargs"))
        if added is not None:
            embedding = embedding + added
        if unet.time_embed_act:
            embedding = unet.time_embed_act(embedding)

        skipped = unet.conv_in(2 * sample - 1 if unet.config.center_input_sample else sample)
        if self.second:
            skipped = skipped + self._first_residual(sample, *self._control(*others[-3:-1]))
        last = unet.up_blocks[-1]
        hidden = last.resnets[-1](torch.cat([others[-1].to(unet.dtype), skipped], dim=1), embedding)
        if hasattr(last, "attentions"):
            hidden = last.attentions[-1](hidden, shared["encoder_hidden_states"], return_dict=False)[0]
        return unet.conv_out(unet.conv_act(unet.conv_norm_out(hidden))).float()

    def _first_residual(self, sample: Tensor, control: Tensor, scale: Tensor) -> Tensor:
        """Computes the one output of the ControlNet that the last layer sees."""
        controlnet = self.second
        if controlnet.config.controlnet_conditioning_channel_order == "bgr":
            control = control.flip(1)
        latents = sample[:, : self.architecture.latent_channels]
        hidden = controlnet.conv_in(latents) + controlnet.controlnet_cond_embedding(control)
        return controlnet.controlnet_down_blocks[0](hidden) * scale


MODULES: dict[str, type[GraphModule]] = {
    "text_encoder": TextEncoder,
    "unet": Unet,
    "unet_cached": CachedUnet,
    "unet_control": Unet,
    "unet_control_cached": CachedUnet,
    "vae_encoder": VaeEncoder,
    "vae_decoder": VaeDecoder,
    "safety_checker": SafetyChecker,
}


def component_class(component: str, config: dict[str, Any]) -> Any:
    if component == "safety_checker":
        from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker

        return StableDiffusionSafetyChecker
    if component == "vae":
        return vae_class(config)
    classes = {
        "text_encoder": transformers.CLIPTextModel,
        "text_encoder_2": transformers.CLIPTextModelWithProjection,
        "unet": diffusers.UNet2DConditionModel,
        "controlnet": diffusers.ControlNetModel,
    }
    return classes[component]
