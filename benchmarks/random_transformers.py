"""The diffusion transformers' true architectures with random weights, which cost what the trained ones cost."""

import string
from pathlib import Path
from typing import Any, Literal, NamedTuple

import diffusers
import safetensors.torch
import torch
import transformers

from sdtriton.export.demo.architecture import build_qwen_tokenizer

from .gpu.models import CLIP_G, CLIP_L, TINY_CLIP, TINY_VAE, VAE, clip_tokenizer

# With "two blocks" every tensor that the transformer sees has its true shape, but the text encoders are thin.
Size = Literal["true", "two blocks", "tiny"]


class Model(NamedTuple):
    title: str
    steps: int
    # As diffusers' pipeline takes it.
    guidance_scale: float


MODELS = {
    "sd35": Model("SD 3.5 Medium", 28, 4.5),
    "klein": Model("FLUX.2 klein 4B", 4, 1.0),
    "z-image": Model("Z-Image Turbo", 8, 0.0),
    "flux1": Model("FLUX.1 dev", 28, 3.5),
}
_TINY_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
# A file is put together in memory before it is written.
_WEIGHTS_IN_A_FILE = 500_000_000


def make_pipeline(name: str, size: Size, device: torch.device, dtype: torch.dtype = torch.float32) -> Any:
    """Makes it on the device and in this type, so the host needs no memory for it. SD 3.5 has no T5."""
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    # A scheduler's tables belong on the host.
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=name in ("klein", "flux1"))
    try:
        with device:
            pipeline_class, parts = {"sd35": _sd35, "klein": _klein, "z-image": _z_image, "flux1": _flux1}[name](size)
    finally:
        torch.set_default_dtype(torch.float32)
    for part in parts.values():
        if isinstance(part, torch.nn.Module):
            part.eval().requires_grad_(False)
    # Z-Image leaves these as whatever was in memory.
    for key, weight in parts["transformer"].named_parameters():
        if key.endswith("pad_token"):
            weight.normal_()
    pipeline = pipeline_class(**parts, scheduler=scheduler)
    if size == "tiny":
        pipeline.register_to_config(_native_size=[128, 128])
    return pipeline


def models_of(pipeline: Any) -> dict[str, Any]:
    return {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}


def write_configs(pipeline: Any, folder: Path) -> None:
    """Writes all of a diffusers folder but the weights."""
    pipeline.save_config(folder)
    for name, part in pipeline.components.items():
        if hasattr(part, "save_config"):
            part.save_config(folder / name)
        elif part is not None:
            getattr(part, "config", part).save_pretrained(folder / name)


def write_random_model(name: str, size: Size, folder: Path) -> None:
    """Writes a diffusers folder in bf16, as the hub has them, without ever holding a whole model."""
    pipeline = make_pipeline(name, size, torch.device("meta"))
    write_configs(pipeline, folder)
    for component, model in models_of(pipeline).items():
        files: list[dict[str, torch.Size]] = [{}]
        for key, weight in model.state_dict().items():
            if sum(shape.numel() for shape in files[-1].values()) > _WEIGHTS_IN_A_FILE:
                files.append({})
            files[-1][key] = weight.shape
        stem = "model" if hasattr(model, "config_class") else "diffusion_pytorch_model"
        for number, shapes in enumerate(files, 1):
            ending = f"-{number:05}-of-{len(files):05}" if len(files) > 1 else ""
            weights = {key: random_weight(key, shape).bfloat16() for key, shape in shapes.items()}
            safetensors.torch.save_file(weights, folder / component / f"{stem}{ending}.safetensors", {"format": "pt"})


def random_weight(name: str, shape: torch.Size) -> torch.Tensor:
    """Scaled so that the activations stay near one, as a trained model's do."""
    if len(shape) < 2:
        is_near_one = name.endswith(("weight", "running_var"))
        return torch.empty(shape).normal_(float(is_near_one), 0.02)
    return torch.empty(shape).normal_(0, 0.5 / shape[1:].numel() ** 0.5)


def _sized(size: Size, true: dict[str, Any], two_blocks: dict[str, Any], tiny: dict[str, Any]) -> dict[str, Any]:
    """A tiny model also has the changes for two blocks."""
    return {"true": true, "two blocks": true | two_blocks, "tiny": true | two_blocks | tiny}[size]


def _vae(size: Size, scaling_factor: float, shift_factor: float) -> Any:
    latents = {"latent_channels": 16, "scaling_factor": scaling_factor, "shift_factor": shift_factor}
    config = _sized(size, VAE, {}, TINY_VAE)
    return diffusers.AutoencoderKL(
        **config, **latents, sample_size=1024, use_quant_conv=False, use_post_quant_conv=False
    )


def _clip_config(size: Size, true: dict[str, Any]) -> Any:
    config = _sized(size, {"projection_dim": true["hidden_size"], **true}, {"num_hidden_layers": 2}, TINY_CLIP)
    return transformers.CLIPTextConfig(**config, eos_token_id=2)


def _qwen(size: Size, model_class: Any) -> dict[str, Any]:
    """The tokenizer knows only the demo model's words, and gives those a token each, as the true one does."""
    true = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
    thin = {"intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 512}
    config = transformers.Qwen3Config(**_sized(size, true, thin, {"hidden_size": 8}), tie_word_embeddings=True)
    return {"text_encoder": model_class(config), "tokenizer": build_qwen_tokenizer()}


def _sd35(size: Size) -> tuple[Any, dict[str, Any]]:
    true = {
        "num_layers": 24,
        "dual_attention_layers": tuple(range(13)),
        "num_attention_heads": 24,
        "caption_projection_dim": 1536,
        "pos_embed_max_size": 384,
        "qk_norm": "rms_norm",
    }
    two_blocks = {"num_layers": 2, "dual_attention_layers": (0,)}
    tiny = {"caption_projection_dim": 32, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    config = _sized(size, true, two_blocks, tiny | _TINY_HEADS | {"pos_embed_max_size": 16})
    return diffusers.StableDiffusion3Pipeline, {
        "transformer": diffusers.SD3Transformer2DModel(**config),
        "vae": _vae(size, 1.5305, 0.0609),
        "text_encoder": transformers.CLIPTextModelWithProjection(_clip_config(size, CLIP_L)),
        "text_encoder_2": transformers.CLIPTextModelWithProjection(_clip_config(size, CLIP_G)),
        "tokenizer": clip_tokenizer(),
        "tokenizer_2": clip_tokenizer(),
        "text_encoder_3": None,
        "tokenizer_3": None,
    }


def _klein(size: Size) -> tuple[Any, dict[str, Any]]:
    true = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}
    tiny = _TINY_HEADS | {"joint_attention_dim": 24, "axes_dims_rope": (4, 4, 4, 4)}
    config = _sized(size, true, {"num_layers": 1, "num_single_layers": 1}, tiny)
    return diffusers.Flux2KleinPipeline, {
        "transformer": diffusers.Flux2Transformer2DModel(**config, guidance_embeds=False),
        "vae": diffusers.AutoencoderKLFlux2(**_sized(size, VAE, {}, TINY_VAE)),
        "is_distilled": True,
        **_qwen(size, transformers.Qwen3ForCausalLM),
    }


def _z_image(size: Size) -> tuple[Any, dict[str, Any]]:
    """Its least is three blocks: one for the image, one for the text, and one for both."""
    tiny = {"dim": 32, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 8, "axes_dims": [4, 6, 6]}
    config = _sized(size, {"axes_lens": [1536, 512, 512]}, {"n_layers": 1, "n_refiner_layers": 1}, tiny)
    return diffusers.ZImagePipeline, {
        "transformer": diffusers.ZImageTransformer2DModel(**config),
        "vae": _vae(size, 0.3611, 0.1159),
        **_qwen(size, transformers.Qwen3Model),
    }


def _flux1(size: Size) -> tuple[Any, dict[str, Any]]:
    tiny = _TINY_HEADS | {"joint_attention_dim": 16, "pooled_projection_dim": 16, "axes_dims_rope": (4, 6, 6)}
    config = _sized(size, {"guidance_embeds": True}, {"num_layers": 1, "num_single_layers": 1}, tiny)
    true_t5 = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
    t5 = _sized(size, true_t5, {"num_layers": 1, "d_ff": 64, "num_heads": 1, "vocab_size": 64}, {"d_model": 16})
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase, *string.digits]
    return diffusers.FluxPipeline, {
        "transformer": diffusers.FluxTransformer2DModel(**config),
        "vae": _vae(size, 0.3611, 0.1159),
        "text_encoder": transformers.CLIPTextModel(_clip_config(size, CLIP_L)),
        "text_encoder_2": transformers.T5EncoderModel(transformers.T5Config(**t5)),
        "tokenizer": clip_tokenizer(),
        # Every prompt is padded to 512 tokens, so the vocabulary has no bearing on speed.
        "tokenizer_2": transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0),
    }
