"""Previews with no export and no server."""

import numpy as np
from PIL import Image

from sdtriton.export.preview_decoder import fit_preview_decoder
from sdtriton.pipeline.calls import run_alone
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.generation import generation_calls, with_caches
from sdtriton.pipeline.previews import PreviewDecoder, PreviewMaker
from sdtriton.pipeline.sampling.sampler import make_samplers


def fitted_decoder(pipeline):
    architecture = pipeline.manifest.architecture
    return PreviewDecoder(fit_preview_decoder(pipeline.components["vae"], architecture), architecture, Device())


class _KeepingAll(PreviewMaker):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.made = []

    def observe(self, sampler, outputs):
        super().observe(sampler, outputs)
        if preview := self.take():
            self.made.append(preview.pixels.numpy())


def draw_with_previews(pipeline, decoder, count, prompt, **request):
    job, manifest, device = pipeline.job(prompt, **request), pipeline.manifest, Device()
    samplers = make_samplers(job.params, manifest, device)
    previews = _KeepingAll(decoder, count, samplers)
    calls = generation_calls(job, samplers, manifest, device, previews=previews)
    return run_alone(calls, with_caches(pipeline.engines, manifest, device, None), device), previews.made


def reduced_like(picture, preview):
    return np.asarray(Image.fromarray(picture).resize(preview.shape[1::-1], Image.Resampling.BOX))
