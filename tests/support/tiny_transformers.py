"""A tiny random pipeline of each diffusion transformer, and what diffusers draws with it."""

import copy
import string
from typing import NamedTuple

import diffusers
import safetensors.torch
import torch
import transformers
from PIL import Image

from sdtriton.export.architectures.original_names import split_layers
from sdtriton.export.demo import MODEL_FOLDER
from sdtriton.export.demo.architecture import build_qwen_tokenizer

from .oracle import grow_to_latents
from .pictures import make_mask, make_photo

PHOTO, MASK = make_photo(80, 64), make_mask(80, 64)
OTHER_PHOTOS = [make_photo(64, 96, seed=1), make_photo(64, 64, seed=2), make_photo(112, 64, seed=3)]
SHORT_PROMPT = "a red circle!"
# To Qwen's tokenizer it is more than one chunk of Z-Image's.
LONG_PROMPT = "a yellow triangle on a black background, drawn with thick crayon lines"
_SIZE = {"width": 80, "height": 64}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_VAE = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (8,) * 4,
    "layers_per_block": 1,
    "norm_num_groups": 2,
}


class Model(NamedTuple):
    # What diffusers' pipelines start with.
    pipeline: str
    title: str
    guidance_scale: float
    # Whether a request may have classifier-free guidance.
    has_cfg: bool


MODELS = {
    "sd3": Model("StableDiffusion3", "SD 3.5 Medium", 4.5, True),
    "sd3-without-t5": Model("StableDiffusion3", "SD 3 without T5", 7.0, True),
    "klein": Model("Flux2Klein", "FLUX.2 klein", 1.0, False),
    "klein-base": Model("Flux2Klein", "FLUX.2 klein base", 4.0, True),
    "z-image": Model("ZImage", "Z-Image Turbo", 1.0, True),
    "flux-dev": Model("Flux", "FLUX.1 dev", 3.5, False),
    "flux-schnell": Model("Flux", "FLUX.1 schnell", 1.0, False),
}
# One of each architecture.
ARCHITECTURES = ("sd3", "klein", "z-image", "flux-dev")


def build_transformer(name, folder):
    torch.manual_seed(0)
    kind = MODELS[name].pipeline
    parts = {"StableDiffusion3": _sd3, "Flux2Klein": _klein, "ZImage": _z_image, "Flux": _flux}[kind](name)
    with torch.no_grad():
        # Norms start at one and padding tokens at zero, which would hide a mix-up of them.
        for key, weight in parts["transformer"].named_parameters():
            if weight.ndim == 1 or "pad_token" in key:
                weight += 0.2 * torch.randn_like(weight)
    pipeline = getattr(diffusers, f"{kind}Pipeline")(**parts)
    pipeline.register_to_config(_native_size=[64, 64])
    pipeline.save_pretrained(folder)


def _clip(model_class):
    config = transformers.CLIPTextConfig.from_pretrained(MODEL_FOLDER / "text_encoder")
    config.num_hidden_layers, config.projection_dim, config.eos_token_id = 3, 24, 2
    return model_class(config)


def _clip_tokenizer(**options):
    return transformers.CLIPTokenizer.from_pretrained(MODEL_FOLDER / "tokenizer", **options)


def _t5():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase, "!", ","]
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    config = transformers.T5Config(
        vocab_size=len(pieces), d_model=80, d_kv=8, d_ff=32, num_layers=1, num_heads=2, feed_forward_proj="gated-gelu"
    )
    return {"encoder": transformers.T5EncoderModel(config), "tokenizer": tokenizer}


def _qwen(model_class, layers):
    tokenizer = build_qwen_tokenizer()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 8, "initializer_range": 0.3}
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer), num_hidden_layers=layers, num_attention_heads=1, num_key_value_heads=1, **sizes
    )
    return {"text_encoder": model_class(config), "tokenizer": tokenizer}


def _vae(scaling_factor, shift_factor):
    return diffusers.AutoencoderKL(**_VAE, latent_channels=16, scaling_factor=scaling_factor, shift_factor=shift_factor)


def _sd3(name):
    t5, version = _t5(), {"qk_norm": "rms_norm", "dual_attention_layers": (0,)}
    if name == "sd3-without-t5":
        t5, version = {"encoder": None, "tokenizer": None}, {}
    sizes = {"joint_attention_dim": 80, "caption_projection_dim": 32, "pooled_projection_dim": 48}
    return {
        "transformer": diffusers.SD3Transformer2DModel(
            sample_size=8, num_layers=3, pos_embed_max_size=15, **_HEADS, **sizes, **version
        ),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        "vae": _vae(1.5305, 0.0609),
        "text_encoder": _clip(transformers.CLIPTextModelWithProjection),
        "tokenizer": _clip_tokenizer(),
        "text_encoder_2": _clip(transformers.CLIPTextModelWithProjection),
        "tokenizer_2": _clip_tokenizer(pad_token="!"),
        "text_encoder_3": t5["encoder"],
        "tokenizer_3": t5["tokenizer"],
    }


def _klein(name):
    vae = diffusers.AutoencoderKLFlux2(**_VAE, latent_channels=4)
    vae.bn.running_mean.normal_(0, 0.2)
    vae.bn.running_var.uniform_(0.5, 2)
    sizes = {"in_channels": 16, "joint_attention_dim": 24, "axes_dims_rope": (4, 4, 4, 4)}
    return {
        "transformer": diffusers.Flux2Transformer2DModel(
            num_layers=2, num_single_layers=1, guidance_embeds=False, **_HEADS, **sizes
        ),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        "vae": vae,
        "is_distilled": name == "klein",
        **_qwen(transformers.Qwen3ForCausalLM, 29),
    }


def _z_image(name):
    sizes = {"dim": 32, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 8, "axes_dims": [4, 6, 6]}
    return {
        "transformer": diffusers.ZImageTransformer2DModel(n_layers=1, n_refiner_layers=2, **sizes),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        "vae": _vae(0.3611, 0.1159),
        **_qwen(transformers.Qwen3Model, 3),
    }


def _flux(name):
    t5, is_dev = _t5(), name == "flux-dev"
    sizes = {"joint_attention_dim": 80, "pooled_projection_dim": 32, "axes_dims_rope": (4, 6, 6)}
    return {
        "transformer": diffusers.FluxTransformer2DModel(
            num_layers=2, num_single_layers=1, guidance_embeds=is_dev, **_HEADS, **sizes
        ),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=is_dev),
        "vae": _vae(0.3611, 0.1159),
        "text_encoder": _clip(transformers.CLIPTextModel),
        "tokenizer": _clip_tokenizer(),
        "text_encoder_2": t5["encoder"],
        "tokenizer_2": t5["tokenizer"],
    }


def tiny_transformer(name, made_once):
    return made_once(f"transformer-{name}", lambda folder: build_transformer(name, folder))


def requests_for(name):
    """Each task, with prompts of unlike lengths."""
    model = MODELS[name]
    requests = [_SIZE, {"init_image": PHOTO, "strength": 0.6}, {"init_image": PHOTO, "mask_image": MASK}]
    requests.append({"init_image": PHOTO, "mask_image": MASK, "strength": 0.5, "scheduler": "euler"})
    if model.has_cfg and model.pipeline != "Flux2Klein":
        requests.append({**_SIZE, "guidance_scale": 3.0, "negative_prompt": "blue"})
    if name == "flux-dev":
        requests.append({**_SIZE, "guidance_scale": 2.0})
    if model.pipeline == "Flux2Klein":
        references = {f"reference_image_{number}": photo for number, photo in enumerate(OTHER_PHOTOS, 2)}
        requests += [{"init_image": PHOTO}, {"init_image": PHOTO, **references, "width": 48, "height": 96}]
        requests.append({"init_image": PHOTO, "mask_image": MASK, "reference_image_2": OTHER_PHOTOS[0]})
    prompts = (SHORT_PROMPT, LONG_PROMPT)
    return [{"prompt": prompts[seed % 2], "seed": seed, "steps": 3, **each} for seed, each in enumerate(requests)]


class TransformerOracle:
    """It shares no code with the server."""

    def __init__(self, name, folder):
        self._model = MODELS[name]
        missing = {"text_encoder_3": None, "tokenizer_3": None} if name == "sd3-without-t5" else {}
        self.pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **missing)

    def draw(self, prompt, *, seed, steps, scheduler=None, init_image=None, mask_image=None, **settings):
        kind, mask = self._model.pipeline, mask_image
        references = [settings.pop(name) for name in sorted(settings) if name.startswith("reference_image")]
        settings = {"guidance_scale": self._model.guidance_scale, **settings}
        if kind == "ZImage" and settings["guidance_scale"] <= 1:
            settings["guidance_scale"] = 0
        if kind == "Flux2Klein" and not mask and settings.get("strength", 1) < 1:
            # It has no pipeline for image-to-image.
            mask = Image.new("L", init_image.size, 255)

        task = ""
        if mask:
            task, grown = "Inpaint", grow_to_latents(mask, 16 if kind == "Flux2Klein" else 8)
            settings = {"strength": 1.0, **settings, "image": init_image, "mask_image": grown, **_size_of(init_image)}
            settings |= {"image_reference": references[0]} if references else {}
        elif init_image and kind == "Flux2Klein":
            settings["image"] = [init_image, *references]
        elif init_image:
            task, settings = "Img2Img", {**settings, "image": init_image, **_size_of(init_image)}

        parts = {**self.pipeline.components, "scheduler": copy.deepcopy(self.pipeline.scheduler)}
        if kind == "Flux2Klein":
            parts["is_distilled"] = self.pipeline.config.is_distilled
        pipeline = getattr(diffusers, f"{kind}{task}Pipeline")(**parts)
        pipeline.set_progress_bar_config(disable=True)
        settings |= {"num_inference_steps": steps, "generator": torch.Generator("cpu").manual_seed(seed)}
        if (kind, task) == ("StableDiffusion3", "Inpaint"):
            picture = self._decode(pipeline(prompt=prompt, output_type="latent", **settings).images)
        else:
            picture = pipeline(prompt=prompt, **settings).images[0]
        return Image.composite(picture, init_image, mask_image) if mask_image else picture

    @torch.no_grad()
    def _decode(self, latents):
        """SD 3's inpainting pipeline takes the VAE's shift off when it encodes, and forgets to add it back."""
        vae = self.pipeline.vae
        decoded = vae.decode(latents / vae.config.scaling_factor + vae.config.shift_factor).sample
        return self.pipeline.image_processor.postprocess(decoded)[0]


def _size_of(image):
    return {"width": image.width, "height": image.height}


def write_peft_lora(pipeline, path, rank=4):
    """For every linear layer of the transformer, as diffusers' trainers save it."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, layer in pipeline.transformer.named_modules(prefix="transformer"):
        # PEFT can't tell the end of these two names from the end of others'.
        if isinstance(layer, torch.nn.Linear) and "2-1" not in name:
            outputs, inputs = layer.weight.shape
            tensors[f"{name}.lora_A.weight"] = torch.randn(rank, inputs, generator=generator) / inputs**0.5
            tensors[f"{name}.lora_B.weight"] = 0.1 * torch.randn(outputs, rank, generator=generator)
    safetensors.torch.save_file(tensors, path)
    return path


def with_original_names(tensors, recipe):
    """Renames and joins a transformer's tensors as its makers' code has them. It is held to diffusers' converter."""
    left = dict(tensors)
    shapes = {key.removesuffix(".weight"): tuple(each.shape) for key, each in left.items() if not key.endswith(".bias")}
    renamed = {}
    for original, parts in split_layers(recipe.original_names, shapes).items():
        for ending in ("", ".weight", ".bias"):
            if parts and parts[0].layer + ending in left:
                rows = torch.tensor([row for part in parts for row in part.rows])
                joined = torch.cat([left.pop(part.layer + ending) for part in parts])[rows.argsort()]
                renamed[original + (".scale" if original.endswith(("query_norm", "key_norm")) else ending)] = joined
    return renamed | left
