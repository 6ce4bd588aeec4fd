"""A fingerprint is a checksum of all that a graph, a set of weights or a TensorRT plan is made from.

Export reuses a file for as long as its fingerprint stays the same. So any change to a recipe here, even to the order or
the type of its items, makes every user export again.
"""

import hashlib
from collections import defaultdict

from ...pipeline.engines import TENSORRT
from ...pipeline.models.architecture import Architecture
from ...pipeline.spec.manifest import Manifest
from ..checksums import cached_sha256
from ..settings import ExportSettings
from ..sources.adapters.embeddings import read_embeddings
from ..sources.adapters.lora import read_lora
from ..sources.source import TEXT_ENCODERS, Source
from ..tracing.onnx_files import RECIPE_VERSION
from ..tracing.precision import is_vae_measured, precision_of

# Raise a version when a change to the code that it names should make users' files be written again.
_ATTENTION_RECIPE_VERSION = 2  # passes/plain_attention.py
_LORA_RECIPE_VERSION = 1  # passes/lora_inputs.py and passes/lora_bypass.py
_WEIGHTS_RECIPE_VERSION = 1  # output/weights.py
_PREVIEW_RECIPE_VERSION = 1  # preview_decoder.py, and pipeline/previews.py
_PLAN_RECIPE_VERSION = 1  # targets/cuda/builder.py
_TRANSFORMER_RECIPE_VERSION = 1  # pipeline/models/transformer_modules.py, and each transformer's own file.
_POOLING_RECIPE_VERSION = 1  # How SDXL's text encoder pools.
_VAE_RECIPE_VERSION = 1  # How a VAE with no config of its own is tested for overflow.


class Fingerprints:
    """Computes the fingerprints of one source's graphs and weights."""

    def __init__(self, source: Source, architecture: Architecture, settings: ExportSettings) -> None:
        """Reads all the LoRAs, so that one that doesn't suit the model fails before any graph is written."""
        self._source, self._architecture, self._settings = source, architecture, settings
        self._loras: dict[str, list[tuple[str, float, list[float]]]] = defaultdict(list)
        for path, strength in source.loras:
            for component, updates in read_lora(path, source).items():
                # PEFT keeps the scales in another file.
                self._loras[component].append((cached_sha256(path), strength, [update.scale for update in updates]))
        self._embeddings = [cached_sha256(embedding.path) for embedding in read_embeddings(source)]

    def of_graph(self, graph: str, engine: str) -> str:
        source, precision = self._source, precision_of(graph, self._architecture, self._settings)
        recipe: list[object] = [RECIPE_VERSION, self._settings.target.name, engine, precision, graph]
        components = list(self._architecture.components_of(graph))
        if precision == "int8":
            # int8 is calibrated on the text encoders' outputs.
            components += TEXT_ENCODERS
        for component in components:
            if component in source.components:
                recipe += [source.digest(component), self._loras.get(component)]
            if component == "text_encoder":
                recipe += [source.clip_skip, self._embeddings]
            if component == "vae" and precision == "fp16":
                # Two text encoders mean SDXL, whose VAE is kept in fp32.
                recipe.append(len(source.text_encoders))
                if is_vae_measured(source):
                    recipe.append(_VAE_RECIPE_VERSION)
        if source.recipe:
            recipe += [_TRANSFORMER_RECIPE_VERSION, source.text_encoders]
        if graph == "text_encoder" and source.is_sdxl:
            recipe.append(_POOLING_RECIPE_VERSION)
        if engine == TENSORRT and graph in self._architecture.denoisers:
            recipe.append(_ATTENTION_RECIPE_VERSION)
        if self._architecture.loras and self._architecture.lora_inputs(graph):
            # Not the rank, since the graph takes any.
            recipe += [_LORA_RECIPE_VERSION, self._architecture.loras.dtype]
        return checksum(recipe)

    def of_weights(self, component: str, precision: str) -> str:
        recipe = [_WEIGHTS_RECIPE_VERSION, precision, self._source.digest(component), self._loras.get(component)]
        if component in TEXT_ENCODERS:
            recipe.append(self._embeddings)
        return checksum(recipe)

    def of_preview_decoder(self) -> str:
        return checksum([_PREVIEW_RECIPE_VERSION, self._source.digest("vae")])


def plan_fingerprint(graph: str, manifest: Manifest) -> str:
    """Returns the fingerprint of a graph's TensorRT plan, which depends on the graph and its profiles."""
    bounds = [[shape.as_list() for shape in profile.shapes] for profile in manifest.profiles[graph]]
    recipe = f"{_PLAN_RECIPE_VERSION} {manifest.graphs[graph].fingerprint} {bounds}"
    if manifest.architecture.loras and manifest.architecture.lora_inputs(graph):
        recipe += f" {manifest.architecture.loras.largest_call_rank}"
    return checksum(recipe)


def checksum(recipe: object) -> str:
    """Returns the SHA-256 of the recipe's text form."""
    return hashlib.sha256(str(recipe).encode()).hexdigest()
