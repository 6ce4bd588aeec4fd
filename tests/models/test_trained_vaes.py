"""The trained VAEs of SD 1.5 and SDXL, exported for a GPU. Random weights show no overflow, seam or preview."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import skimage.data
import torch
from diffusers import AutoencoderKL
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

from sdtriton.model_repository.manifest_file import read_manifest
from sdtriton.pipeline.calls import run_batch
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.engines.opening import open_engines
from sdtriton.pipeline.images.tiling import run_vae
from sdtriton.pipeline.previews import PreviewDecoder
from sdtriton.pipeline.spec.manifest import Manifest
from support.commands import ops
from support.pictures import psnr

# A photograph of a cat.
INIT_IMAGE = skimage.data.chelsea()[:296, :448]
TILE = 256


@dataclass
class Exported:
    name: str
    folder: Path
    repository: Path
    progress: str
    manifest: Manifest
    engines: dict


@pytest.fixture(scope="module", params=["sd-vae-ft-mse", "sdxl-vae"])
def exported(request, cuda_repository, tmp_path_factory):
    """In the demo model, so that no rule for SDXL applies, and only the values can tell."""
    for file in ("config.json", "diffusion_pytorch_model.safetensors"):
        folder = Path(hf_hub_download(f"stabilityai/{request.param}", file)).parent
    repository = shutil.copytree(cuda_repository, tmp_path_factory.mktemp("vae") / "models")
    flags = ("--model", "demo", "--vae", folder, "--target", "cuda", "--defer-build", "--repository", repository)
    progress = ops("export", *flags).stderr
    manifest = read_manifest(repository, "sd")
    return Exported(request.param, folder, repository, progress, manifest, open_engines(manifest, repository, Device()))


def to_tensor(photo):
    return torch.from_numpy(photo).permute(2, 0, 1)[None] / 127.5 - 1


def to_pixels(tensor):
    return ((tensor[0].permute(1, 2, 0).clamp(-1, 1) + 1) * 127.5).round().byte().numpy()


def through(engines, graph, name, tensor, tile):
    calls, outputs = run_vae(graph, name, tensor, tile), None
    try:
        while True:
            (outputs,) = run_batch(engines[graph], [calls.send(outputs)])
    except StopIteration as end:
        return end.value


@torch.inference_mode()
def round_trip(engines, tile=None):
    moments = through(engines, "vae_encoder", "pixels", to_tensor(INIT_IMAGE), tile)
    return to_pixels(through(engines, "vae_decoder", "latents", moments[:, :4], tile and tile // 8))


@torch.inference_mode()
def test_export_finds_by_measurement_just_the_vae_that_truly_overflows(exported):
    vae, corner = AutoencoderKL.from_pretrained(exported.folder), to_tensor(INIT_IMAGE[100:164, 150:214])
    latents = vae.encode(corner).latent_dist.mode()
    outputs = vae.half().encode(corner.half()).latent_dist.parameters, vae.decode(latents.half()).sample
    overflows = [not output.isfinite().all() for output in outputs]
    findings = [line for line in exported.progress.splitlines() if "since its values reach" in line]
    print(f"{exported.name}: NaN in fp16 on the photo (encoder, decoder): {overflows}", *findings, sep="\n")

    precisions = {exported.manifest.graphs[graph].precision for graph in ("vae_encoder", "vae_decoder")}
    if exported.name == "sdxl-vae":
        assert any(overflows) and precisions == {"fp32"} and len(findings) == 2
    else:
        assert not any(overflows) and precisions == {"fp16"}


@torch.inference_mode()
def test_a_photo_survives_the_round_trip_whole_and_in_tiles(exported):
    whole, tiled = round_trip(exported.engines), round_trip(exported.engines, TILE)
    vae = AutoencoderKL.from_pretrained(exported.folder)
    vae.enable_tiling()
    vae.tile_sample_min_size, vae.tile_latent_min_size = TILE, TILE // 8
    expected = to_pixels(vae.decode(vae.encode(to_tensor(INIT_IMAGE)).latent_dist.mode()).sample)
    ratios = psnr(whole, INIT_IMAGE), psnr(tiled, INIT_IMAGE), psnr(tiled, expected)
    print("{}: {:.1f} dB whole, {:.1f} in tiles, and {:.1f} from diffusers' tiles".format(exported.name, *ratios))
    assert ratios[0] > 28 and ratios[1] > ratios[0] - 2 and ratios[2] > 40
    assert not np.array_equal(tiled, whole)


@torch.inference_mode()
def test_a_photos_preview_is_close_to_its_decoded_picture(exported, tmp_path):
    architecture = exported.manifest.architecture
    weights = safetensors.torch.load_file(exported.manifest.preview_decoder_file(exported.repository))["weights"]
    decoder, sheet, ratios = PreviewDecoder(weights, architecture, Device()), Image.new("RGB", (2048, 1024)), {}
    for column, name in enumerate(("astronaut", "chelsea", "coffee", "rocket")):
        photo = np.array(ImageOps.fit(Image.fromarray(getattr(skimage.data, name)()), (512, 512)))
        latents = through(exported.engines, "vae_encoder", "pixels", to_tensor(photo), None)[:, :4]
        decoded = Image.fromarray(to_pixels(through(exported.engines, "vae_decoder", "latents", latents, None)))
        preview = Image.fromarray(decoder.decode(architecture.to_latents(latents), decoded.size).numpy())
        ratios[name] = round(psnr(preview, decoded.resize(preview.size, Image.Resampling.BOX)), 1)
        sheet.paste(decoded, (512 * column, 0))
        sheet.paste(preview.resize(decoded.size), (512 * column, 512))
    sheet.save(tmp_path / "previews.png")
    print(f"{exported.name}: previews' PSNR {ratios}; see {tmp_path / 'previews.png'}")
    assert min(ratios.values()) >= 20
