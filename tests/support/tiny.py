"""A random pipeline with SD 1.5's levels, native size and scheduler, and very few channels."""

import json

import torch
from diffusers import AutoencoderKL, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextModel

from sdtriton.export.demo import MODEL_FOLDER

# Like SD 1.5's, it leaves most keys unset, so each scheduler class falls back on its own defaults.
SCHEDULER_CONFIG = {
    "_class_name": "PNDMScheduler",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "set_alpha_to_one": False,
    "skip_prk_steps": True,
    "steps_offset": 1,
    "clip_sample": False,
}


def build_tiny_model(folder):
    torch.manual_seed(0)
    demo = StableDiffusionPipeline.from_pretrained(MODEL_FOLDER)
    parts = {
        "text_encoder": CLIPTextModel(demo.text_encoder.config),
        "unet": UNet2DConditionModel(
            sample_size=64,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "UpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            block_out_channels=(16, 16, 32, 32),
            layers_per_block=1,
            cross_attention_dim=demo.text_encoder.config.hidden_size,
            attention_head_dim=2,
            norm_num_groups=2,
        ),
        "vae": AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(8, 8, 8, 8),
            norm_num_groups=2,
        ),
    }
    StableDiffusionPipeline(**{**demo.components, **parts}, requires_safety_checker=False).save_pretrained(folder)
    (folder / "scheduler/scheduler_config.json").write_text(json.dumps(SCHEDULER_CONFIG))
