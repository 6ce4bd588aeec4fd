"""A file for each diffusion transformer, which sets `RECIPE`: how export recognises and describes that model."""

import importlib
import pkgutil
from functools import cache

from .recipe import TransformerRecipe


@cache
def find_recipes() -> dict[str, TransformerRecipe]:
    """Returns every recipe, by its architecture's `kind`."""
    modules = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
    return {module.RECIPE.architecture.kind: module.RECIPE for module in modules if hasattr(module, "RECIPE")}
