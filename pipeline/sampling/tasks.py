"""All that differs between families of models while a picture is drawn. The stages and the step loop only ask.

It follows diffusers' pipelines, down to the order in which they draw random numbers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...client.errors import InvalidRequestError
from ...client.fields import Values
from ..batches import Tensors
from ..images.pictures import repeat_edges, to_vae_input
from ..models.architecture import INPAINTING, INSTRUCT, PLAIN
from ..request.job import Job, Plan
from ..request.sizes import padded
from ..spec.manifest import Manifest
from .schedulers import max_steps

Noise = Callable[[], np.ndarray]


class Start(NamedTuple):
    noise: np.ndarray
    # The latents that the noise is added to. With none, the picture starts from noise alone.
    origin: np.ndarray | None = None
    # The photo's latents and a mask, outside which they are put back after each step.
    kept: tuple[np.ndarray, np.ndarray] | None = None
    # Joined to the latents in each call: one row for all, or a row for each.
    channels: np.ndarray | None = None


class Family:
    """A UNet that takes only latents. It repaints by putting the photo back around the mask."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._architecture, self._defaults = manifest, manifest.architecture, manifest.defaults

    def check(self, values: Values) -> None:
        if "control_image" in values and not self._architecture.has_controlnet:
            raise InvalidRequestError("control_image needs a pipeline that was exported with --controlnet")

    def settle(self, values: Values, steps: int, scheduler: str) -> Values:
        """The part of a plan that depends on the family."""
        usual = self._defaults.strength_with_mask if "mask_image" in values else self._defaults.strength
        strength = values.get("strength", usual) if "init_image" in values else None
        is_guided = values.get("guidance_scale", self._defaults.guidance_scale) > 1
        # diffusers' image-to-image for LCM spreads all the steps over the strength, where its schedule has enough.
        is_lcm = self._architecture.guidance_width and not self._architecture.pooled_width
        room = int((max_steps(scheduler, self._manifest) or 0) * (strength or 0))
        return {
            "strength": strength,
            "image_guidance_scale": None,
            "guided_rows": self._architecture.guided_rows if is_guided else 1,
            "runs_all_steps": bool(is_lcm and steps <= room and not values.keys() & {"mask_image", "control_image"}),
        }

    def unused_inputs(self, plan: Plan) -> dict[str, str]:
        """Those that have no effect on this picture, each with the reason."""
        unused = {"image_guidance_scale": "unless the model is InstructPix2Pix"}
        if plan.strength is None:
            unused["strength"] = "without an init_image"
        if plan.control_scale is None:
            unused["control_scale"] = "without a control_image"
        if self._architecture.guidance_width:
            unused["negative_prompt"] = "on a model that has its guidance built in"
        elif not plan.guided:
            unused["negative_prompt"] = "unless guidance_scale is above 1 and guidance_cutoff above 0"
        return unused

    def photos_encoded(self, plan: Plan) -> tuple[str, ...]:
        """The job's arrays that the VAE's encoder makes."""
        return () if plan.strength is None else ("moments",)

    def vae_input(self, name: str, job: Job) -> np.ndarray:
        return to_vae_input(job.arrays["photo"])

    def start(self, job: Job, draw: Noise) -> Start:
        if job.plan.strength is None:
            return Start(draw())
        photo, noise = self._latents_of(job.arrays["moments"], draw), draw()
        if "mask" not in job.arrays:
            return Start(noise, photo)
        # diffusers samples the masked photo too, though this UNet never sees it.
        self._latents_of(job.arrays["moments"], draw)
        return Start(noise, None if job.plan.strength == 1 else photo, kept=(photo, self._latent_mask(job)))

    def steady_inputs(self, job: Job) -> Tensors:
        """The UNet's inputs that are the same at each step. The prompt's row is the last, and the others negative."""
        plan, architecture = job.plan, self._architecture
        prompts = [0] * (plan.guided_rows - 1) + [-1]
        inputs = {"text": job.arrays["text"][prompts]}
        conditions: list[Any] = []
        if architecture.pooled_width:
            width, height = padded(plan.size)
            conditions += [job.arrays["pooled"][prompts], [[height, width, 0, 0, height, width]] * len(prompts)]
        if architecture.guidance_width:
            conditions.append(_embed_guidance(plan.guidance_scale, architecture.guidance_width))
        if conditions:
            inputs["conditions"] = np.concatenate(conditions, axis=1, dtype=np.float32)
        if plan.control_scale:
            inputs["control"] = repeat_edges(job.arrays["control"]).transpose(2, 0, 1)[None].repeat(len(prompts), 0)
            inputs["control_scale"] = np.full((len(prompts), 1), plan.control_scale, np.float32)
        return inputs

    def guide(self, rows: np.ndarray, plan: Plan) -> np.ndarray:
        """In numpy, whose operations cost a third of torch's at this size."""
        negative, positive = rows[:1], rows[1:]
        return negative + np.float32(plan.guidance_scale) * (positive - negative)

    def _latents_of(self, moments: np.ndarray, draw: Noise) -> np.ndarray:
        if not self._architecture.has_tiny_vae:
            mean, log_variance = np.split(moments, 2, axis=1)
            moments = mean + np.exp(0.5 * log_variance.clip(-30, 20)) * draw()
        return np.float32(self._architecture.vae_scaling_factor) * moments

    def _latent_mask(self, job: Job) -> np.ndarray:
        scale = self._architecture.vae_scale
        return _mask_of(job)[None, None, ::scale, ::scale].astype(np.float32)


class Inpainting(Family):
    """The UNet also sees the mask, and the photo outside it. With no mask, all is repainted."""

    def photos_encoded(self, plan: Plan) -> tuple[str, ...]:
        return ("masked_moments",) if plan.strength in (None, 1) else ("moments", "masked_moments")

    def vae_input(self, name: str, job: Job) -> np.ndarray:
        if name == "moments":
            return super().vae_input(name, job)
        kept = ~_mask_of(job)
        return super().vae_input(name, job) * kept if kept.any() else np.zeros((1, 3, *kept.shape), np.float32)

    def start(self, job: Job, draw: Noise) -> Start:
        photo = self._latents_of(job.arrays["moments"], draw) if "moments" in job.arrays else None
        noise = draw()
        masked = self._latents_of(job.arrays["masked_moments"], draw)
        return Start(noise, photo, channels=np.concatenate([self._latent_mask(job), masked], axis=1))


class Instruct(Family):
    """InstructPix2Pix. Its rows are: neither photo nor prompt, the photo alone, and both."""

    def check(self, values: Values) -> None:
        super().check(values)
        if "init_image" not in values:
            raise InvalidRequestError("init_image is required: this model edits a photo as the prompt tells it to")

    def settle(self, values: Values, steps: int, scheduler: str) -> Values:
        settled = super().settle(values, steps, scheduler)
        scale = values.get("image_guidance_scale", self._defaults.image_guidance_scale)
        rows = settled["guided_rows"] if scale >= 1 else 1
        return {**settled, "strength": None, "image_guidance_scale": scale, "guided_rows": rows}

    def unused_inputs(self, plan: Plan) -> dict[str, str]:
        unused = {**super().unused_inputs(plan), "strength": "on InstructPix2Pix; use image_guidance_scale"}
        if plan.guided:
            del unused["image_guidance_scale"]
        else:
            reason = "unless guidance_scale is above 1, image_guidance_scale at least 1 and guidance_cutoff above 0"
            unused |= {"image_guidance_scale": reason, "negative_prompt": reason}
        return unused

    def photos_encoded(self, plan: Plan) -> tuple[str, ...]:
        return ("moments",)

    def start(self, job: Job, draw: Noise) -> Start:
        mean = job.arrays["moments"][:, : self._architecture.latent_channels]
        return Start(draw(), channels=np.concatenate([np.zeros_like(mean), mean, mean]))

    def guide(self, rows: np.ndarray, plan: Plan) -> np.ndarray:
        neither, photo, both = np.split(rows, 3)
        scales = np.array([plan.guidance_scale, plan.image_guidance_scale], np.float32)
        return neither + scales[0] * (both - photo) + scales[1] * (photo - neither)


def family_of(manifest: Manifest) -> Family:
    return {PLAIN: Family, INPAINTING: Inpainting, INSTRUCT: Instruct}[manifest.architecture.task](manifest)


def _mask_of(job: Job) -> np.ndarray:
    return repeat_edges(job.arrays["mask"]) if "mask" in job.arrays else np.ones(padded(job.plan.size)[::-1], bool)


def _embed_guidance(scale: float, width: int) -> np.ndarray:
    half = width // 2
    angles = 1000 * (scale - 1) * 10000 ** (-np.arange(half) / (half - 1))
    return np.concatenate([np.sin(angles), np.cos(angles), np.zeros(width % 2)])[None]
