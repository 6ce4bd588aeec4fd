"""For any environment: `step_peer.py PEER MODEL CACHE` times a guided step at 512 px for each line it reads."""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch


def load(peer: str, model: str, cache: str) -> Callable[..., Any]:
    if peer == "optimum-intel":
        from optimum.intel import OVStableDiffusionPipeline

        if not os.path.exists(cache):
            exported = OVStableDiffusionPipeline.from_pretrained(model, export=True, compile=False, load_in_8bit=False)
            exported.save_pretrained(f"{cache}.partial")
            os.rename(f"{cache}.partial", cache)
            del exported
        # Exact, as the others are, and at a fixed shape, which is its fastest.
        config = {"INFERENCE_PRECISION_HINT": "f32"}
        pipeline = OVStableDiffusionPipeline.from_pretrained(cache, compile=False, ov_config=config)
        pipeline.reshape(batch_size=1, height=512, width=512, num_images_per_prompt=1)
        return pipeline.unet

    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel.from_pretrained(model, subfolder="unet")
    if peer == "eager":
        return unet
    # Freezing lets it fold and repack the weights.
    return torch.compile(unet.to(memory_format=torch.channels_last), options={"freezing": True})


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    step = load(*sys.argv[1:])
    inputs = torch.randn(1, 4, 64, 64).repeat(2, 1, 1, 1), torch.tensor([500]), torch.randn(2, 77, 768)
    with torch.no_grad():
        for _ in sys.stdin:
            start = time.perf_counter()
            step(*inputs)
            print(time.perf_counter() - start, file=answers, flush=True)
