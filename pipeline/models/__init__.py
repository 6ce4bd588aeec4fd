"""A file for each model architecture, which sets `ARCHITECTURE`. No other serving code names one."""

import importlib
import pkgutil

from .architecture import VAE_GRAPHS, Architecture


def _find_architectures() -> dict[str, type[Architecture]]:
    # The files of PyTorch modules are left out, since some stages never load torch.
    names = [each.name for each in pkgutil.iter_modules(__path__) if not each.name.endswith("modules")]
    found = [getattr(importlib.import_module(f"{__name__}.{name}"), "ARCHITECTURE", None) for name in names]
    return {each.kind: each for each in found if each}


ARCHITECTURES = _find_architectures()

_DENOISERS = (graph for each in ARCHITECTURES.values() for pair in each.cached_variant_of.items() for graph in pair)
# Every graph that any pipeline can have.
GRAPHS = ("text_encoder", *dict.fromkeys(_DENOISERS), *VAE_GRAPHS, "safety_checker")
