"""diffusers, as the oracle and as the contender that users have today."""

from collections.abc import Sequence
from typing import Any

import diffusers
import numpy as np
import torch

from .requests import GUIDANCE_SCALE, STRENGTH, Request
from .timing import Draw


def drawing_with(pipeline: Any, guidance_scale: float = GUIDANCE_SCALE) -> Draw:
    """One picture after another, since it can't batch pictures of several sizes."""
    pipeline.set_progress_bar_config(disable=True)

    def draw_one(request: Request) -> np.ndarray:
        settings = {
            "num_inference_steps": request.steps,
            "guidance_scale": guidance_scale,
            "generator": torch.Generator("cpu").manual_seed(request.seed),
        }
        if request.photo:
            result = from_photo(request.prompt, image=request.photo, strength=STRENGTH, **settings)
        else:
            result = pipeline(prompt=request.prompt, width=request.size[0], height=request.size[1], **settings)
        return np.asarray(result.images[0])

    def draw(requests: Sequence[Request]) -> list[np.ndarray]:
        return [draw_one(request) for request in requests]

    if not hasattr(pipeline, "unet"):
        return draw
    if hasattr(pipeline, "text_encoder_2"):
        from_photo = diffusers.StableDiffusionXLImg2ImgPipeline(**pipeline.components, add_watermarker=False)
    else:
        from_photo = diffusers.StableDiffusionImg2ImgPipeline(**pipeline.components, requires_safety_checker=False)
    from_photo.set_progress_bar_config(disable=True)
    return draw


def compile_whole(pipeline: Any) -> None:
    """The whole UNet, with CUDA graphs, for one size."""
    pipeline.unet.to(memory_format=torch.channels_last)
    pipeline.unet.compile(fullgraph=True, **_compiler(pipeline, mode="reduce-overhead"))


def compile_blocks(pipeline: Any, for_any_size: bool) -> None:
    """diffusers' regional compilation. All of SDXL's UNet, or one for any size, would use up the time."""
    pipeline.unet.to(memory_format=torch.channels_last)
    pipeline.unet.compile_repeated_blocks(fullgraph=True, dynamic=for_any_size, **_compiler(pipeline, mode="default"))


def _compiler(pipeline: Any, mode: str) -> dict[str, str]:
    if pipeline.device.type == "cpu":
        # A rehearsal traces the model, but spares the minutes that a CPU's kernels take to compile.
        return {"backend": "eager"}
    return {"mode": mode}
