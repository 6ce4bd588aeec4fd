"""Checksums of all that a graph, a set of weights or a plan is made from. While one holds, export keeps the thing."""

import hashlib
from collections import defaultdict

from ...pipeline.engines import TENSORRT
from ...pipeline.models.architecture import Architecture
from ...pipeline.spec.manifest import Manifest
from ..checksums import sha256_once
from ..settings import ExportSettings
from ..sources.adapters.embeddings import read_embeddings
from ..sources.adapters.lora import read_lora
from ..sources.source import TEXT_ENCODERS, Source
from ..tracing.onnx_files import RECIPE_VERSION
from ..tracing.precision import is_vae_measured, precision_of

# Raise one when a change in passes/plain_attention.py, weights.py or gpu/builder.py should redo users' files.
_ATTENTION_RECIPE_VERSION, _WEIGHTS_RECIPE_VERSION, _PLAN_RECIPE_VERSION = 2, 1, 1
# Likewise for how SDXL's text encoder pools, and for how a VAE with no config of its own is measured.
_POOLING_RECIPE_VERSION, _VAE_RECIPE_VERSION = 1, 1


class Fingerprints:
    def __init__(self, source: Source, architecture: Architecture, settings: ExportSettings) -> None:
        """This reads all the LoRAs, so one that doesn't fit fails before a graph is written."""
        self._source, self._architecture, self._settings = source, architecture, settings
        self._loras: dict[str, list[tuple[str, float, list[float]]]] = defaultdict(list)
        for path, strength in source.loras:
            for component, updates in read_lora(path, source).items():
                # PEFT keeps the scales in another file.
                self._loras[component].append((sha256_once(path), strength, [update.scale for update in updates]))
        self._embeddings = [sha256_once(embedding.path) for embedding in read_embeddings(source)]

    def of_graph(self, graph: str, engine: str) -> str:
        source, precision = self._source, precision_of(graph, self._settings)
        recipe: list[object] = [RECIPE_VERSION, self._settings.target.name, engine, precision, graph]
        # int8 is calibrated on the text encoder's outputs.
        for component in (*self._architecture.components_of(graph), *(TEXT_ENCODERS if precision == "int8" else ())):
            if component in source.components:
                recipe += [source.digest(component), self._loras.get(component)]
            if component == "text_encoder":
                recipe += [source.clip_skip, self._embeddings]
            if component == "vae" and precision == "fp16":
                # SDXL's is kept in fp32.
                recipe.append(len(source.text_encoders))
                if is_vae_measured(source):
                    recipe.append(_VAE_RECIPE_VERSION)
        if graph == "text_encoder" and "text_encoder_2" in source.components:
            recipe.append(_POOLING_RECIPE_VERSION)
        if engine == TENSORRT and graph in self._architecture.denoisers:
            recipe.append(_ATTENTION_RECIPE_VERSION)
        return checksum(recipe)

    def of_weights(self, component: str, precision: str) -> str:
        recipe = [_WEIGHTS_RECIPE_VERSION, precision, self._source.digest(component), self._loras.get(component)]
        if component in TEXT_ENCODERS:
            recipe.append(self._embeddings)
        return checksum(recipe)


def plan_fingerprint(graph: str, manifest: Manifest) -> str:
    bounds = [[list(shape) for shape in profile.shapes] for profile in manifest.profiles[graph]]
    return checksum(f"{_PLAN_RECIPE_VERSION} {manifest.graphs[graph].fingerprint} {bounds}")


def checksum(recipe: object) -> str:
    return hashlib.sha256(str(recipe).encode()).hexdigest()
