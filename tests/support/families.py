"""A tiny random pipeline of each family, and the adapters for them. They share the demo's VAE and vocabulary."""

import copy

import diffusers
import safetensors.torch
import torch
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from transformers import (
    CLIPConfig,
    CLIPImageProcessor,
    CLIPTextModel,
    CLIPTextModelWithProjection,
    CLIPTokenizer,
)

from sdtriton.export.demo import MODEL_FOLDER

_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
_UNET = {
    "sample_size": 8,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "block_out_channels": (16, 32),
    "layers_per_block": 1,
    "cross_attention_dim": 32,
    "attention_head_dim": 2,
    "norm_num_groups": 2,
}
_XL_UNET = {
    "cross_attention_dim": 64,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 24 + 6 * 8,
}
_SD2_UNET = {"use_linear_projection": True, "upcast_attention": True}
_EULER = ("EulerDiscreteScheduler", {"timestep_spacing": "leading", "steps_offset": 1})
_PNDM = ("PNDMScheduler", {"skip_prk_steps": True, "steps_offset": 1})
# The pipeline's class, what is special about its UNet, and its scheduler.
_FAMILIES = {
    "sd1": ("StableDiffusion", {}, _PNDM),
    "sd2": (
        "StableDiffusion",
        _SD2_UNET,
        ("DDIMScheduler", {"prediction_type": "v_prediction", "clip_sample": False, "steps_offset": 1}),
    ),
    "sdxl": ("StableDiffusionXL", _XL_UNET, _EULER),
    "sdxl-turbo": (
        "StableDiffusionXL",
        _XL_UNET,
        ("EulerAncestralDiscreteScheduler", {"timestep_spacing": "trailing"}),
    ),
    "lcm": ("LatentConsistencyModel", {"time_cond_proj_dim": 16}, ("LCMScheduler", {})),
    "sd1-inpainting": ("StableDiffusionInpaint", {"in_channels": 9}, _PNDM),
    "sdxl-inpainting": ("StableDiffusionXLInpaint", {**_XL_UNET, "in_channels": 9}, _EULER),
    "pix2pix": ("StableDiffusionInstructPix2Pix", {"in_channels": 8}, ("EulerAncestralDiscreteScheduler", {})),
}


def build_family(family, folder):
    kind, special, (scheduler, settings) = _FAMILIES[family]
    demo = diffusers.StableDiffusionPipeline.from_pretrained(MODEL_FOLDER)
    other_tokenizer = CLIPTokenizer.from_pretrained(MODEL_FOLDER / "tokenizer", pad_token="!")
    text = copy.deepcopy(demo.text_encoder.config)
    # The real configs have this wrong id too, and CLIP then takes the largest id for the end.
    text.num_hidden_layers, text.projection_dim, text.eos_token_id = 3, 24, 2
    torch.manual_seed(0)
    parts = {
        "vae": demo.vae,
        "tokenizer": other_tokenizer if family == "sd2" else demo.tokenizer,
        "text_encoder": CLIPTextModel(text),
        "scheduler": getattr(diffusers, scheduler)(**_BETAS, **settings),
    }
    if "XL" in kind:
        parts |= {"tokenizer_2": other_tokenizer, "text_encoder_2": CLIPTextModelWithProjection(text)}
    else:
        parts |= {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    unet = diffusers.UNet2DConditionModel(**{**_UNET, **special})
    getattr(diffusers, f"{kind}Pipeline")(**parts, unet=unet).save_pretrained(folder)


def build_controlnet(model, folder):
    torch.manual_seed(1)
    config = {**diffusers.UNet2DConditionModel.load_config(model / "unet"), "in_channels": 4}
    controlnet = diffusers.ControlNetModel.from_config(config, conditioning_embedding_out_channels=(4, 4, 8, 8))
    for weight in controlnet.parameters():
        # Its last layers start at zero, and it would do nothing.
        if weight.ndim == 4:
            torch.nn.init.kaiming_normal_(weight)
    controlnet.save_pretrained(folder)


def build_kohya_lora(model, path):
    """With text encoders and convolutions. For SDXL it has the original UNet's names, as kohya's do."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(model)
    is_xl = hasattr(pipeline, "text_encoder_2")
    attention = "input_blocks_3_1" if is_xl else "down_blocks_1_attentions_0"
    block, text_layer = pipeline.unet.down_blocks[1].attentions[0], "text_model_encoder_layers_0"
    layers = {
        f"unet_{attention}_proj_in": block.proj_in,
        f"unet_{attention}_transformer_blocks_0_attn2_to_v": block.transformer_blocks[0].attn2.to_v,
        f"unet_{attention}_transformer_blocks_0_attn1_to_out_0": block.transformer_blocks[0].attn1.to_out[0],
        f"unet_{attention}_transformer_blocks_0_ff_net_2": block.transformer_blocks[0].ff.net[2],
        f"unet_{'output_blocks_2_0_in_layers_2' if is_xl else 'up_blocks_1_resnets_0_conv1'}": (
            pipeline.unet.up_blocks[1].resnets[0].conv1
        ),
    }
    encoders = {"te1": pipeline.text_encoder, "te2": pipeline.text_encoder_2.text_model} if is_xl else {}
    for name, encoder in (encoders or {"te": pipeline.text_encoder}).items():
        # All four, as trainers do: diffusers tells the format by `out_proj`, and without it drops the others.
        for each in ("q_proj", "k_proj", "v_proj", "out_proj"):
            layers[f"{name}_{text_layer}_self_attn_{each}"] = getattr(encoder.encoder.layers[0].self_attn, each)
        layers[f"{name}_{text_layer}_mlp_fc1"] = encoder.encoder.layers[0].mlp.fc1
    torch.manual_seed(2)
    tensors = {}
    for name, layer in layers.items():
        outputs, *inputs = layer.weight.shape
        tensors[f"lora_{name}.lora_down.weight"] = 0.2 * torch.randn(4, *inputs)
        tensors[f"lora_{name}.lora_up.weight"] = 0.2 * torch.randn(outputs, 4, *[1] * (len(inputs) - 1))
        tensors[f"lora_{name}.alpha"] = torch.tensor(2.0)
    safetensors.torch.save_file(tensors, path)


def build_diffusers_lora(model, folder):
    """As diffusers' trainers save one, with its alpha in the metadata."""
    from peft import LoraConfig, get_peft_model_state_dict

    pipeline, saved = diffusers.DiffusionPipeline.from_pretrained(model), {}
    torch.manual_seed(3)
    for name, targets in (("unet", ["to_q", "to_v", "to_out.0"]), ("text_encoder", ["q_proj", "out_proj"])):
        config = LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False)
        getattr(pipeline, name).add_adapter(config)
        saved[f"{name}_lora_layers"] = get_peft_model_state_dict(getattr(pipeline, name))
        saved[f"{name}_lora_adapter_metadata"] = config.to_dict()
    pipeline.save_lora_weights(folder, **saved)


def build_embedding(path, is_xl):
    torch.manual_seed(4)
    names = ("clip_l", "clip_g") if is_xl else ("emb_params",)
    safetensors.torch.save_file({name: torch.randn(3, 32) for name in names}, path)


def add_safety_checker(pipeline, flagged, passed):
    """One that flags the first picture, and not the second."""
    torch.manual_seed(5)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    checker = StableDiffusionSafetyChecker(CLIPConfig(vision_config=vision, projection_dim=16)).eval()
    processor = CLIPImageProcessor()
    with torch.no_grad():
        pixels = processor([flagged, passed], return_tensors="pt").pixel_values
        first, second = checker.visual_projection(checker.vision_model(pixels)[1])
        checker.concept_embeds.normal_()[5] = first
        checker.special_care_embeds.normal_()
        checker.special_care_embeds_weights[:] = checker.concept_embeds_weights[:] = 1
        checker.concept_embeds_weights[5] = (1 + torch.cosine_similarity(first, second, 0)) / 2
    pipeline.register_modules(safety_checker=checker, feature_extractor=processor)
