"""Makes the PNG that a caller gets from what the pipeline drew: at the size that was asked, and with its settings."""

import json
from dataclasses import dataclass
from typing import Any

import pybase64
from PIL import Image

from ...client import Result
from ...client.image_encoding import encode_image, with_png_text
from ...client.schemas import PipelineDescription
from ..sizes import Size
from .fields import Img2Img, Request
from .infotext import write_infotext
from .inpainting import Inpainting, blur_of
from .options import exported_clip_skip
from .samplers import name_scheduler
from .sizes import Sizes
from .translation import Translation, message_as_sent

# By `inpainting_fill`.
_MASKED_CONTENT = ("fill", "original", "latent noise", "latent nothing")


@dataclass(frozen=True)
class Picture:
    """One picture of a response. `info` is the pipeline's."""

    base64: str
    size: Size
    infotext: str
    warnings: list[str]
    info: dict[str, Any]


@dataclass(frozen=True)
class PictureMaker:
    """What all the pictures of one request have in common."""

    request: Request
    pipeline: str
    description: PipelineDescription
    translation: Translation
    inpainting: Inpainting | None

    @property
    def sizes(self) -> Sizes | None:
        return self.translation.sizes

    def make(self, result: Result) -> Picture:
        """It may decode and encode the image, so call it in a thread."""
        info = result.info
        png, size = result.data, (info["width"], info["height"])
        warnings = [message_as_sent(warning) for warning in info["warnings"]]
        if info.get("hires") and info["hires_steps"] != self.translation.inputs.get("hires_steps", info["hires_steps"]):
            warnings.append(f"hr_second_pass_steps was {info['hires_steps']}, the most at this denoising_strength")
        enlarged = f"the picture was drawn at {size[0]}x{size[1]}, the pipeline's limit, and enlarged"
        image = None
        if self.inpainting:
            image = self.inpainting.paste(result.image)
            if self.inpainting.is_enlarged:
                warnings.append(enlarged)
        # A size that a hook has given the image is kept.
        elif self.sizes and size == self.sizes.drawn != self.sizes.asked:
            image = result.image.resize(self.sizes.asked, Image.Resampling.LANCZOS)
            warnings.append(enlarged)
        # A hook has chosen another format, but WebUI's callers read only PNG.
        elif info["output_format"] != "png":
            image = result.image
        if image is not None:
            png, size = encode_image(image, "png"), image.size
        infotext = write_infotext(info["prompt"], info["negative_prompt"], self._settings(info, size))
        own_settings = json.dumps(result.settings | {"model": self.pipeline})
        png = with_png_text(png, {"parameters": infotext, "sdtriton": own_settings})
        return Picture(pybase64.b64encode_as_string(png), size, infotext, warnings, info)

    def _settings(self, info: dict[str, Any], size: Size) -> dict[str, Any]:
        """Returns the settings under WebUI's labels, and in its order. They are what ran, and not what was asked."""
        sampler, schedule_type = name_scheduler(info["scheduler"], self.description)
        clip_skip = exported_clip_skip(self.description)
        if self.sizes and self.inpainting:
            size = self.sizes.asked
        settings = {
            "Steps": info["steps"],
            "Sampler": sampler,
            "Schedule type": schedule_type,
            "CFG scale": info["guidance_scale"],
            "Image CFG scale": info["image_guidance_scale"],
            "Seed": info["seed"],
            "Size": _as_text(size),
            "Model": self.pipeline,
            "Denoising strength": info["strength"],
            "Clip skip": clip_skip if clip_skip > 1 else None,
            "RNG": "CPU",
        }
        if info.get("hires"):
            settings |= self._second_pass_settings(info, size)
        if self.inpainting and isinstance(self.request, Img2Img):
            settings |= _mask_settings(self.request)
        return settings

    def _second_pass_settings(self, info: dict[str, Any], size: Size) -> dict[str, Any]:
        first_pass = info["first_pass_width"], info["first_pass_height"]
        if self.sizes and self.sizes.first_pass:
            first_pass = self.sizes.first_pass
        return {
            "Size": _as_text(first_pass),
            "Denoising strength": info["hires_strength"],
            "Hires resize": _as_text(size),
            "Hires steps": info["hires_steps"],
            "Hires upscaler": info["hires_upscaler"].capitalize(),
        }


def _mask_settings(request: Img2Img) -> dict[str, Any]:
    across, down = blur_of(request)
    return {
        "Mask mode": "Inpaint not masked" if request.inpainting_mask_invert else None,
        "Mask blur": across if across == down else None,
        "Inpaint area": "Only masked" if request.inpaint_full_res else None,
        "Masked area padding": request.inpaint_full_res_padding if request.inpaint_full_res else None,
        "Masked content": _MASKED_CONTENT[request.inpainting_fill],
    }


def _as_text(size: Size) -> str:
    return f"{size[0]}x{size[1]}"
