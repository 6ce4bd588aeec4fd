"""Each diffusion transformer against diffusers, on the PyTorch engine, with no server."""

import numpy as np
import pytest
import torch
from PIL import Image

from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.images.pixels import from_vae_output, to_vae_input, upload_padded
from support.in_process import load_in_process
from support.pictures import TOLERANCE, difference, make_photo, psnr
from support.previews import draw_with_previews, fitted_decoder, reduced_like
from support.tiny_transformers import (
    ARCHITECTURES,
    MODELS,
    SHORT_PROMPT,
    TransformerOracle,
    requests_for,
    tiny_transformer,
)


@pytest.mark.parametrize("name", MODELS)
def test_each_task_matches_diffusers(name, made_once):
    folder = tiny_transformer(name, made_once)
    pipeline, oracle = load_in_process(folder), TransformerOracle(name, folder)
    assert pipeline.manifest.family == MODELS[name].title
    for request in requests_for(name):
        assert difference(pipeline.draw(**request), oracle.draw(**request)) <= TOLERANCE, request
    # Or a fault in the text's path could hide within the tolerance.
    first = requests_for(name)[0]
    assert difference(pipeline.draw(**first), pipeline.draw(**first | {"prompt": "a blue square"})) > TOLERANCE


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_two_passes_and_their_previews(name, made_once):
    folder = tiny_transformer(name, made_once)
    pipeline, oracle = load_in_process(folder), TransformerOracle(name, folder)
    request = {"seed": 1, "steps": 4}
    enlarged = oracle.draw(SHORT_PROMPT, width=48, height=32, **request).resize((96, 64), Image.Resampling.LANCZOS)
    request |= {"width": 96, "height": 64, "hires": 1, "first_pass_width": 48}
    picture, previews = draw_with_previews(pipeline, fitted_decoder(pipeline), 100, SHORT_PROMPT, **request)
    # FLUX.2 would take the first pass for a reference photo too.
    if name != "klein":
        assert (
            difference(picture, oracle.draw(SHORT_PROMPT, init_image=enlarged, strength=0.5, seed=1, steps=4))
            <= TOLERANCE
        )
    assert [preview.shape[:2] for preview in previews] == [(8, 12)] * 4 + [(16, 24)] * 2
    assert pipeline.draw(SHORT_PROMPT, hires_upscaler="latent", **request).shape == picture.shape


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.inference_mode()
def test_the_preview_decoder_fits_each_kind_of_latents(name, made_once):
    pipeline = load_in_process(tiny_transformer(name, made_once))
    architecture, engines = pipeline.manifest.architecture, pipeline.engines
    pixels = to_vae_input(upload_padded(np.asarray(make_photo(192, 192)), (192, 192), Device()))
    latents = engines["vae_encoder"].run({"pixels": pixels})["output"][:, : architecture.latent_channels]
    picture = from_vae_output(engines["vae_decoder"].run({"latents": latents})["output"], (192, 192)).numpy()
    preview = fitted_decoder(pipeline).decode(architecture.to_latents(latents), (192, 192)).numpy()
    expected = reduced_like(picture, preview)
    # A random VAE is far from linear, but the preview must beat a blank.
    assert psnr(preview, expected) > psnr(np.full_like(expected, expected.mean((0, 1))), expected)
