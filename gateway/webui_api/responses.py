"""The body that answers `txt2img` and `img2img`."""

import json
from typing import Any

from .fields import Img2Img, Request
from .options import exported_clip_skip
from .pictures import Picture, PictureMaker
from .samplers import name_scheduler


def response_body(maker: PictureMaker, pictures: list[Picture], timestamp: str) -> dict[str, Any]:
    return {
        "images": [picture.base64 for picture in pictures] if maker.request.send_images else [],
        "parameters": _parameters(maker.request),
        "info": json.dumps(_info(maker, pictures, timestamp)),
    }


def _parameters(request: Request) -> dict[str, Any]:
    """It is made from the declared fields and not from the body, in which SillyTavern sends the key."""
    parameters = request.model_dump()
    if isinstance(request, Img2Img):
        parameters |= {"init_images": None, "mask": None}
        if request.include_init_images:
            parameters["init_images"] = [photo.decode() for photo in request.init_images]
            parameters["mask"] = request.mask.decode() if request.mask else None
    return parameters


def _info(maker: PictureMaker, pictures: list[Picture], timestamp: str) -> dict[str, Any]:
    first, infos = pictures[0].info, [picture.info for picture in pictures]
    warnings = maker.translation.warnings + [warning for picture in pictures for warning in picture.warnings]
    return {
        "prompt": first["prompt"],
        "all_prompts": [info["prompt"] for info in infos],
        "negative_prompt": first["negative_prompt"],
        "all_negative_prompts": [info["negative_prompt"] for info in infos],
        "seed": first["seed"],
        "all_seeds": [info["seed"] for info in infos],
        "subseed": -1,
        "all_subseeds": [-1] * len(infos),
        "subseed_strength": 0,
        "width": pictures[0].size[0],
        "height": pictures[0].size[1],
        "sampler_name": name_scheduler(first["scheduler"], maker.description)[0],
        "cfg_scale": first["guidance_scale"],
        "steps": first["steps"],
        "batch_size": maker.request.batch_size,
        "restore_faces": False,
        "sd_model_name": maker.pipeline,
        "sd_model_hash": None,
        "denoising_strength": first["hires_strength"] if first.get("hires") else first["strength"],
        "extra_generation_params": {},
        # WebUI may put a grid of the pictures before them.
        "index_of_first_image": 0,
        "infotexts": [picture.infotext for picture in pictures],
        "styles": [],
        "job_timestamp": timestamp,
        "clip_skip": exported_clip_skip(maker.description),
        # WebUI has no such key.
        "warnings": list(dict.fromkeys(warnings)),
    }
