"""What diffusers draws for a request. It shares no code with the server."""

from contextlib import contextmanager

import diffusers
import numpy as np
import torch
from PIL import Image

_DPM = {"algorithm_type": "dpmsolver++", "use_karras_sigmas": False}
SCHEDULERS = {
    "default": None,
    "ddim": (diffusers.DDIMScheduler, {}),
    "pndm": (diffusers.PNDMScheduler, {}),
    "euler": (diffusers.EulerDiscreteScheduler, {"use_karras_sigmas": False}),
    "euler_a": (diffusers.EulerAncestralDiscreteScheduler, {}),
    "heun": (diffusers.HeunDiscreteScheduler, {"use_karras_sigmas": False}),
    "dpmpp_2m": (diffusers.DPMSolverMultistepScheduler, _DPM),
    "dpmpp_2m_karras": (diffusers.DPMSolverMultistepScheduler, {**_DPM, "use_karras_sigmas": True}),
    "dpmpp_2m_sde": (diffusers.DPMSolverMultistepScheduler, {**_DPM, "algorithm_type": "sde-dpmsolver++"}),
    "unipc": (diffusers.UniPCMultistepScheduler, {"use_karras_sigmas": False}),
    "lcm": (diffusers.LCMScheduler, {}),
}


def grow_to_latents(mask, scale):
    """diffusers looks at one pixel of each latent, and so leaves part of a mask unpainted."""
    return (
        mask.point(lambda level: 255 * (level >= 128))
        .reduce(scale)
        .point(lambda level: 255 * (level > 0))
        .resize(mask.size, Image.Resampling.NEAREST)
    )


class Oracle:
    def __init__(self, folder, **components):
        self.pipeline = diffusers.StableDiffusionPipeline.from_pretrained(folder, **components)

    @contextmanager
    def shortcuts(self, guided_calls, interval):
        """The whole UNet still runs on both rows. What the shortcuts would not compute is then overwritten."""
        unet, features = self.pipeline.unet, []

        def reuse_features(layer, arguments):
            joined, width = arguments[0].clone(), unet.config.block_out_channels[0]
            features.append(features[-1] if len(features) % interval else joined[:, :width].clone())
            joined[:, :width] = features[-1]
            return joined, *arguments[1:]

        def drop_guidance(layer, arguments, outputs):
            return outputs if len(features) <= guided_calls else (outputs[0][-1:].expand_as(outputs[0]),)

        with (
            unet.up_blocks[-1].resnets[-1].register_forward_pre_hook(reuse_features),
            unet.register_forward_hook(drop_guidance),
        ):
            yield

    def draw(self, prompt, *, seed, steps=30, scheduler="default", init_image=None, mask_image=None, **settings):
        own = self.pipeline.scheduler
        scheduler_class, overrides = SCHEDULERS[scheduler] or (type(own), {})
        components = {**self.pipeline.components, "scheduler": scheduler_class.from_config(own.config, **overrides)}
        pipeline_class = diffusers.StableDiffusionPipeline
        if mask_image:
            pipeline_class = diffusers.StableDiffusionInpaintPipeline
            settings.update(image=init_image, width=init_image.width, height=init_image.height)
            settings.update(mask_image=grow_to_latents(mask_image, self.pipeline.vae_scale_factor))
        elif init_image:
            pipeline_class = diffusers.StableDiffusionImg2ImgPipeline
            settings.update(image=init_image)
        pipeline = pipeline_class(**components, requires_safety_checker=False)
        pipeline.set_progress_bar_config(disable=True)
        generator = torch.Generator("cpu").manual_seed(seed)
        picture = pipeline(prompt, num_inference_steps=steps, generator=generator, **settings).images[0]
        return Image.composite(picture, init_image, mask_image) if mask_image else picture

    def encode_in_chunks(self, prompt, chunks):
        tokenizer = self.pipeline.tokenizer
        ids = tokenizer(prompt, add_special_tokens=False, verbose=False).input_ids
        framed = [[tokenizer.bos_token_id, *ids[i * 75 : i * 75 + 75], tokenizer.eos_token_id] for i in range(chunks)]
        padded = np.array([row + [tokenizer.pad_token_id] * (77 - len(row)) for row in framed])
        with torch.no_grad():
            return self.pipeline.text_encoder(torch.from_numpy(padded))[0].flatten(0, 1)[None]
