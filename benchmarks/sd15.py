"""SD 1.5's true architecture with random weights, which cost what the trained ones cost."""

from pathlib import Path

from sdtriton.ops.options import print_progress

from .processes import new_process

_PARAMETERS = {"unet": 859_520_964, "vae": 83_653_863, "text_encoder": 123_060_480}


def ensure(parent: Path) -> Path:
    """The model's folder, built if need be in a process that then gives its memory back."""
    folder = parent / "sd15"
    if not folder.exists():
        print_progress("Building SD 1.5's architecture with random weights")
        with new_process() as process:
            process.submit(_build, folder).result()
    return folder


def _build(folder: Path) -> None:
    import torch
    from diffusers import AutoencoderKL, StableDiffusionPipeline, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel

    from sdtriton.export.demo import MODEL_FOLDER

    torch.manual_seed(0)
    # For its tokenizer and scheduler. Every prompt is padded to 77 tokens, so the vocabulary has no bearing on speed.
    demo = StableDiffusionPipeline.from_pretrained(MODEL_FOLDER)
    text_config = CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    parts = {
        "text_encoder": CLIPTextModel(text_config),
        "unet": UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
        "vae": AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
            sample_size=512,
        ),
    }
    counts = {name: sum(parameter.numel() for parameter in part.parameters()) for name, part in parts.items()}
    if counts != _PARAMETERS:
        raise RuntimeError(f"This is not SD 1.5: it has {counts} parameters, not {_PARAMETERS}")
    pipeline = StableDiffusionPipeline(**{**demo.components, **parts}, requires_safety_checker=False)
    unfinished = folder.with_suffix(".partial")
    pipeline.save_pretrained(unfinished)
    unfinished.rename(folder)
