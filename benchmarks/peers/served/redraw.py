"""What both peers run: diffusers' image-to-image pipeline. It lives in their environments, without sdtriton."""

import base64
import io
import os
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from diffusers import StableDiffusionImg2ImgPipeline
from PIL import Image, ImageOps


class Redrawer:
    def __init__(self) -> None:
        if threads := int(os.environ["PEER_THREADS"]):
            torch.set_num_threads(threads)
        self._pipeline = StableDiffusionImg2ImgPipeline.from_pretrained(os.environ["PEER_MODEL"], safety_checker=None)
        if torch.cuda.is_available():
            self._pipeline.to("cuda", torch.float16)
        self._pipeline.set_progress_bar_config(disable=True)

    @torch.inference_mode()
    def redraw(self, requests: list[dict[str, Any]]) -> list[str]:
        """Base64 PNGs. diffusers would resize a mixed batch, so it is split by size, and padded as sdtriton pads."""
        photos = [_read(request["init_image"]) for request in requests]
        padded = [_pad(photo) for photo in photos]
        groups = defaultdict(list)
        for index, request in enumerate(requests):
            groups[padded[index].size, request["steps"], request["strength"]].append(index)
        files = [""] * len(requests)
        for (_, steps, strength), group in groups.items():
            pictures = self._pipeline(
                [requests[index]["prompt"] for index in group],
                image=[padded[index] for index in group],
                num_inference_steps=steps,
                strength=strength,
                generator=[torch.Generator("cpu").manual_seed(requests[index]["seed"]) for index in group],
            ).images
            for index, picture in zip(group, pictures, strict=True):
                file = io.BytesIO()
                picture.crop((0, 0, *photos[index].size)).save(file, "PNG", compress_level=3)
                files[index] = base64.b64encode(file.getvalue()).decode()
        return files


def _read(text: str) -> Image.Image:
    return ImageOps.exif_transpose(Image.open(io.BytesIO(base64.b64decode(text)))).convert("RGB")


def _pad(photo: Image.Image) -> Image.Image:
    return Image.fromarray(
        np.pad(np.asarray(photo), [(0, -photo.height % 8), (0, -photo.width % 8), (0, 0)], mode="edge")
    )
