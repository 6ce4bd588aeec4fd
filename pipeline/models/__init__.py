"""A file for each model architecture. The code that generates and serves images names none of them."""

from .architecture import VAE_GRAPHS, Architecture
from .sd import StableDiffusion
from .sdxl import StableDiffusionXl

ARCHITECTURES: dict[str, type[Architecture]] = {each.kind: each for each in (StableDiffusion, StableDiffusionXl)}

_DENOISERS = (graph for each in ARCHITECTURES.values() for pair in each.cached_variant_of.items() for graph in pair)
# Every graph that any pipeline can have.
GRAPHS = ("text_encoder", *dict.fromkeys(_DENOISERS), *VAE_GRAPHS, "safety_checker")
