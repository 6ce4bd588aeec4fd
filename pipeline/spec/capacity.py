"""How much one call to a graph may hold."""

from ...client.fields import MAX_ROWS
from ..loras.layout import LORA_TEXT_BATCH_SIZE
from ..models.architecture import Architecture, Size
from .manifest import Limits, Manifest
from .profiles import Shape

# It takes any 4,000 characters of English, even with a vocabulary that spells each word out.
_MAX_CHUNKS_WITHOUT_PROFILES = 54
_TRAINED_REFERENCE_AREA = 1024 * 1024


def max_text_chunks(manifest: Manifest) -> int:
    """The most chunks that one prompt may have."""
    if most := manifest.architecture.most_text_chunks:
        return most
    profiles = manifest.profiles.get(manifest.architecture.denoisers[0], [])
    return max((profile.max_shape.text_chunks for profile in profiles), default=_MAX_CHUNKS_WITHOUT_PROFILES)


def text_batch_size(architecture: Architecture) -> int:
    """The most chunks of prompts in one call to the text encoder."""
    return LORA_TEXT_BATCH_SIZE if architecture.loras else architecture.text_batch_size


def max_reference_area(limits: Limits) -> int:
    """A larger reference photo is scaled down to this many pixels."""
    return min(_TRAINED_REFERENCE_AREA, limits.max_area)


def max_reference_tokens(architecture: Architecture, limits: Limits) -> int:
    """The most tokens that one image's reference photos come to. The first may be as large as the image."""
    if not architecture.max_references:
        return 0
    area = limits.max_area + (architecture.max_references - 1) * max_reference_area(limits)
    # Each photo is padded to whole tokens, by less than a row and a column of them.
    padding = architecture.max_references * 2 * (limits.max_side // architecture.side_multiple + 1)
    return area // architecture.side_multiple**2 + padding


def max_batch_size(graph: str, manifest: Manifest) -> int:
    """The largest batch size of one call to a graph."""
    if manifest.profiles:
        return max(profile.max_shape.batch_size for profile in manifest.profiles[graph])
    if graph in manifest.architecture.denoisers:
        return manifest.architecture.cfg_batch_size * manifest.limits.max_batch
    # One image keeps a device busy in the VAE, and a second would only need as much memory again.
    return {"text_encoder": text_batch_size(manifest.architecture), "safety_checker": MAX_ROWS}.get(graph, 1)


def max_images_per_call(
    manifest: Manifest, graph: str, size: Size, text_chunks: int, on_gpu: bool, reference_area: int = 0
) -> int:
    """How many images of this padded size, each with that many pixels of reference photos, fit in one denoiser call."""
    limits, architecture = manifest.limits, manifest.architecture
    if not on_gpu:
        return max(1, min(limits.max_batch, limits.max_call_area // (size[0] * size[1] + reference_area)))
    width, height = (side // architecture.vae_scale for side in size)
    shape = Shape(1, height, width, text_chunks, reference_area // architecture.side_multiple**2)
    batch_sizes = [profile.max_shape.batch_size for profile in manifest.profiles[graph] if profile.takes(shape)]
    # A size that no profile takes goes alone, and fails alone.
    return max(1, max(batch_sizes, default=0) // architecture.cfg_batch_size)
