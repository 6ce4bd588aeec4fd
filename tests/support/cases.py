"""Each family and adapter: how it is exported, what it is asked, and what diffusers draws for that."""

import copy
import inspect
from dataclasses import dataclass, field

import diffusers
import safetensors.torch
import torch
from PIL import Image

from . import families
from .oracle import SCHEDULERS, grow_to_latents
from .pictures import make_mask, make_photo

INIT_IMAGE, MASK, CONTROL = make_photo(72, 56), make_mask(72, 56), make_photo(72, 56, seed=1)
WORD = "my-style"
_TEXT = {"width": 72, "height": 56}
_PHOTO = {"init_image": INIT_IMAGE, "strength": 0.6}
_MASKED = {"init_image": INIT_IMAGE, "mask_image": MASK}
_USUAL = [
    _TEXT,
    {**_TEXT, "negative_prompt": "blue!!", "guidance_scale": 3.0, "scheduler": "dpmpp_2m_sde"},
    {**_TEXT, "guidance_scale": 1.0},
    _PHOTO,
    _MASKED,
    {**_MASKED, "strength": 0.6, "scheduler": "euler_a"},
]
_CONTROLLED = [
    {"control_image": CONTROL},
    {**_PHOTO, "control_image": CONTROL, "control_scale": 0.5},
    {**_MASKED, "control_image": CONTROL, "control_scale": 1.5},
]
_EDITS = [
    {"init_image": INIT_IMAGE},
    {"init_image": INIT_IMAGE, "image_guidance_scale": 2.5, "negative_prompt": "blue", "scheduler": "ddim"},
    {"init_image": INIT_IMAGE, "image_guidance_scale": 0.5},
    _MASKED,
]


@dataclass(frozen=True)
class Case:
    family: str
    title: str
    # The defaults that it must get.
    guidance_scale: float
    requests: list[dict] = field(default_factory=lambda: _USUAL)
    flags: tuple[str, ...] = ()
    # For the oracle: the scheduler that the flags stand for.
    scheduler: tuple | None = None
    has_adapters: bool = False


CASES = {
    "sd2": Case("sd2", "SD 2.x (v-prediction)", 7.5),
    "sdxl": Case("sdxl", "SDXL", 5),
    "turbo": Case("sdxl-turbo", "SDXL Turbo", 1),
    "lightning": Case(
        "sdxl",
        "SDXL Lightning",
        1,
        flags=("--distilled", "lightning"),
        scheduler=(diffusers.EulerDiscreteScheduler, {"timestep_spacing": "trailing"}),
    ),
    "lcm": Case("lcm", "SD 1.x LCM", 8, [_TEXT, {**_TEXT, "guidance_scale": 3.0}, _PHOTO, _MASKED]),
    "inpainting": Case("sd1-inpainting", "SD 1.x inpainting", 7.5),
    "sdxl-inpainting": Case("sdxl-inpainting", "SDXL inpainting", 5),
    "pix2pix": Case("pix2pix", "SD 1.x InstructPix2Pix", 7.5, _EDITS),
    "sd1-adapted": Case("sd1", "SD 1.x", 7.5, _USUAL + _CONTROLLED, ("--clip-skip", "2"), has_adapters=True),
    "sdxl-adapted": Case("sdxl", "SDXL", 5, _USUAL + _CONTROLLED, has_adapters=True),
}


class Prepared:
    """A case's files, and its oracle."""

    def __init__(self, name, made_once):
        self.name, self.case = name, CASES[name]
        family = self.case.family
        self.model = made_once(family, lambda folder: families.build_family(family, folder))
        self.flags = ["--model", self.model, *self.case.flags]
        self.prompt = f"a red circle!!! in {WORD}, flat"
        self.pipeline = diffusers.DiffusionPipeline.from_pretrained(self.model)
        self._is_xl = family.startswith("sdxl")
        if self.case.has_adapters:
            self._adapt(made_once(f"{family}-adapters", self._build_adapters))

    def requests(self):
        return [{"seed": seed, "steps": 4, **request} for seed, request in enumerate(self.case.requests)]

    def draw(self, seed, steps, scheduler="default", init_image=None, mask_image=None, control_image=None, **settings):
        own, channels = self.pipeline.scheduler, self.pipeline.unet.config.in_channels
        scheduler_class, overrides = SCHEDULERS[scheduler] or self.case.scheduler or (type(own), {})
        config = {**own.config, **(self.case.scheduler[1] if self.case.scheduler else {})}
        if self.case.scheduler:
            config.pop("_use_default_values", None)
        parts = {**self.pipeline.components, "scheduler": scheduler_class.from_config(config, **overrides)}
        settings = {"guidance_scale": self.case.guidance_scale, **settings}
        if "--clip-skip" in self.case.flags:
            # Cut off, since diffusers' own `clip_skip` leaves out the negative prompt.
            parts["text_encoder"] = self._without_last_layer
        if channels == 9 and not mask_image:
            # All of the picture is repainted.
            settings.setdefault("strength", 1.0)
            init_image, mask_image = init_image or INIT_IMAGE, Image.new("L", INIT_IMAGE.size, 255)
        task = "Img2Img" if init_image else ""
        if init_image:
            settings["image"] = init_image
        if channels == 8:
            task = "InstructPix2Pix"
        elif mask_image:
            task, usual = "Inpaint", 0.99 if channels == 9 and self._is_xl else 1.0
            grown = grow_to_latents(mask_image, self.pipeline.vae_scale_factor)
            settings = {"strength": usual, **settings, "mask_image": grown, **_TEXT}
        if control_image:
            task, parts["controlnet"] = f"ControlNet{task}", self._controlnet
            settings["control_image" if init_image else "image"] = control_image
            settings["controlnet_conditioning_scale"] = settings.pop("control_scale", 1.0)
        base = "LatentConsistencyModel" if self.name == "lcm" and not mask_image else "StableDiffusion"
        pipeline_class = getattr(diffusers, f"{base}{'XL' * self._is_xl}{task}Pipeline")
        parts |= {"requires_safety_checker": False, "add_watermarker": False}
        known = inspect.signature(pipeline_class.__init__).parameters
        pipeline = pipeline_class(**{name: part for name, part in parts.items() if name in known})
        pipeline.set_progress_bar_config(disable=True)
        generator = torch.Generator("cpu").manual_seed(seed)
        picture = pipeline(self.prompt, num_inference_steps=steps, generator=generator, **settings).images[0]
        return Image.composite(picture, init_image, mask_image) if mask_image else picture

    def _build_adapters(self, folder):
        families.build_controlnet(self.model, folder / "controlnet")
        families.build_kohya_lora(self.model, folder / "kohya.safetensors")
        families.build_diffusers_lora(self.model, folder / "trained")
        families.build_embedding(folder / f"{WORD}.safetensors", self._is_xl)

    def _adapt(self, folder):
        pipeline, embedding = self.pipeline, folder / f"{WORD}.safetensors"
        self.flags += ["--lora", f"{folder}/kohya.safetensors:0.8", "--lora", folder / "trained"]
        self.flags += ["--embedding", embedding, "--controlnet", folder / "controlnet"]
        self._controlnet = diffusers.ControlNetModel.from_pretrained(folder / "controlnet")
        for path, scale in ((folder / "kohya.safetensors", 0.8), (folder / "trained", 1)):
            pipeline.load_lora_weights(str(path))
            pipeline.fuse_lora(lora_scale=scale)
            pipeline.unload_lora_weights()
        for name, vectors in safetensors.torch.load_file(embedding).items():
            end = "_2" if name == "clip_g" else ""
            encoder, tokenizer = getattr(pipeline, f"text_encoder{end}"), getattr(pipeline, f"tokenizer{end}")
            pipeline.load_textual_inversion(vectors, token=WORD, text_encoder=encoder, tokenizer=tokenizer)
        if self._is_xl:
            # With the config's wrong id, CLIP would pool at the embedding's token, whose id is the largest.
            pipeline.text_encoder_2.text_model.eos_token_id = pipeline.tokenizer_2.eos_token_id
        self._without_last_layer = copy.deepcopy(pipeline.text_encoder)
        del self._without_last_layer.encoder.layers[-1]
