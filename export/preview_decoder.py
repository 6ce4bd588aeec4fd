"""Fits the preview decoder to the model's own VAE, by least squares on pictures that are made up here."""

import numpy as np
import safetensors.torch
import torch
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor
from torch.nn import functional

from ..client.reporting import Report
from ..pipeline.images.pixels import to_vae_input
from ..pipeline.models.architecture import VAE_GRAPHS, Architecture
from ..pipeline.previews import neighbourhoods, preview_layout
from ..pipeline.spec.manifest import Manifest, WeightsRecord
from .freeing import release_memory
from .output.fingerprints import Fingerprints
from .output.staging import Staging, describe_files
from .sources.source import Source
from .tracing.graphs import load_component

# Each takes a real VAE several seconds on a CPU.
_PICTURES = 6
# In the VAE's own latent positions, along each side.
_PICTURE_SIDE = 24
_SHAPES = 150
# The ridge penalty, as a share of the features' mean energy.
_RIDGE = 0.01


def store_preview_decoder(
    source: Source, manifest: Manifest, fingerprints: Fingerprints, staging: Staging, report: Report
) -> WeightsRecord:
    """Writes the decoder's weights into the staging folder, and returns their record."""
    file, fingerprint = manifest.preview_decoder_file(staging.folder), fingerprints.of_preview_decoder()
    if record := staging.reuse_preview_decoder(fingerprint, file.parent):
        return record
    report("Fitting the preview decoder to the VAE")
    release_memory()
    weights = fit_preview_decoder(load_component("vae", source), manifest.architecture)
    file.parent.mkdir(parents=True)
    file.write_bytes(safetensors.torch.save({"weights": weights}))
    return WeightsRecord(fingerprint, "fp32", describe_files(file.parent))


@torch.inference_mode()
def fit_preview_decoder(vae: torch.nn.Module, architecture: Architecture) -> Tensor:
    """Returns the matrix that takes each latent position's neighbourhood to its pixels in the preview."""
    encoder, decoder = (architecture.make_module(graph, {"vae": vae}) for graph in VAE_GRAPHS)
    pixels_per_position, reduction = preview_layout(architecture)
    random, inputs, targets = np.random.default_rng(0), [], []
    for _ in range(_PICTURES):
        picture = _draw_picture(_PICTURE_SIDE * pixels_per_position * reduction, random)
        # If the encoder gives a variance too, that comes after the mean.
        encoded = encoder(to_vae_input(torch.from_numpy(picture).permute(2, 0, 1)[None]))[
            :, : architecture.latent_channels
        ]
        inputs.append(neighbourhoods(encoded, architecture).flatten(0, 1))
        reduced = functional.avg_pool2d(decoder(encoded).clamp(-1, 1), reduction)
        targets.append(functional.pixel_unshuffle(reduced, pixels_per_position)[0].flatten(1).T)
    features, pixels = torch.cat(inputs).double(), torch.cat(targets).double()
    gram = features.T @ features
    # The last feature is the bias, which takes no penalty.
    penalty = _RIDGE * features[:, :-1].var(dim=0).mean().clamp(min=1e-12) * len(features)
    gram.diagonal()[:-1].add_(penalty)
    return torch.linalg.solve(gram, features.T @ pixels).float().contiguous()


def _draw_picture(side: int, random: np.random.Generator) -> np.ndarray:
    """Overlapping shapes of all sizes have edges and colours much as photos do. This is the dead leaves model."""
    picture = Image.new("RGB", (side, side), "grey")
    draw = ImageDraw.Draw(picture)
    for radius in sorted(2 + side / 3 * random.uniform(size=_SHAPES) ** 7, reverse=True):
        # Some are black or white, and some grey.
        colour = np.clip(random.uniform(-30, 285) + random.normal(0, random.uniform(0, 100), 3), 0, 255)
        circle = (random.uniform(0, side), random.uniform(0, side), radius)
        draw.regular_polygon(circle, int(random.integers(3, 9)), random.uniform(0, 360), tuple(map(int, colour)))
    blurred = np.asarray(picture.filter(ImageFilter.GaussianBlur(random.uniform(0.5, 2))))
    grain = random.normal(0, random.uniform(0, 8), (side, side, 1))
    return np.clip(blurred + grain, 0, 255).astype(np.uint8)
