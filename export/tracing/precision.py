"""Chooses each graph's precision: first from the configs, and then from the values that its weights produce."""

import math

from cachetools import cached

from ...client.reporting import Report
from ...pipeline.models.architecture import VAE_GRAPHS, Architecture
from ...pipeline.models.modules import GraphModule
from ...pipeline.models.transformer import TRANSFORMERS
from ..freeing import free_large_blocks_at_once, release_memory
from ..settings import ExportSettings
from ..sources.source import Source, is_tiny
from .graphs import load_graph
from .overflow import FP16_SAFE_PEAK, peak_value


def precision_of(graph: str, architecture: Architecture, settings: ExportSettings) -> str:
    """Returns the precision that the settings ask for this graph, before any test for overflow.

    int8 is only for the UNet, and bf16 is not for the text encoder or the safety checker. The UNet does most of the
    work, and those would lose more than they gain. A transformer's int8 is only how PyTorch holds its weights.
    """
    requested, usual = settings.precision, settings.target.precisions[0]
    if settings.target.on_gpu and requested != "fp32":
        if graph in architecture.bf16_graphs or (requested == "bf16" and graph in architecture.denoisers):
            return "bf16"
        if requested == "bf16":
            return usual
    if graph != "unet" and (
        requested == "int8" or (requested == "bf16" and graph in ("text_encoder", "safety_checker"))
    ):
        return usual
    return requested


def expected_precisions(
    source: Source, architecture: Architecture, settings: ExportSettings, reads_weights: bool = False
) -> dict[str, str]:
    """Predicts each graph's precision from the configs.

    With `reads_weights`, a VAE that has no config of its own is loaded and tested for overflow.
    """
    full = {cached_graph: graph for graph, cached_graph in architecture.cached_variant_of.items()}
    precisions = {graph: precision_of(full.get(graph, graph), architecture, settings) for graph in architecture.graphs}
    for graph, precision in precisions.items():
        if precision == "fp16" and _is_known_to_overflow(graph, source, architecture, reads_weights):
            precisions[graph] = "fp32"
    return precisions


def load_in_safe_precision(
    graph: str, source: Source, architecture: Architecture, requested: str, report: Report
) -> tuple[GraphModule, str]:
    """Loads a graph, and returns it with the precision to use: `requested`, or a wider one if fp16 would overflow.

    The module's weights are in fp32, except for a denoiser that a GPU can run in 16 bits.
    """
    report("loading")
    release_memory()
    is_transformer = graph in TRANSFORMERS
    half = graph in architecture.denoisers and (requested == "fp16" or (requested == "bf16" and is_transformer))
    if half:
        free_large_blocks_at_once()
    module = load_graph(graph, source, architecture, requested if half else "fp32")
    if requested != "fp16":
        return module, requested
    if _is_known_to_overflow(graph, source, architecture, reads_weights=True):
        report("kept in fp32, since SDXL's VAE overflows in fp16; --vae takes one that was mended for it")
        return module, "fp32"
    peak = peak_value(module)
    if peak <= FP16_SAFE_PEAK:
        return module, requested
    # bf16 has fp32's range in half the memory, and is precise enough for a transformer.
    wider = "bf16" if is_transformer else "fp32"
    if math.isfinite(peak):
        report(f"kept in {wider}, since its values reach {peak:,.0f} and fp16 ends at 65,504")
    else:
        report(f"kept in {wider}, since its values are past fp16's range")
    if half:
        del module
        release_memory()
        module = load_graph(graph, source, architecture, wider)
    return module, wider


def is_vae_measured(source: Source) -> bool:
    """Tells whether the VAE must be run to find out if it overflows.

    One from a single file has borrowed SDXL's config, which doesn't say whether it was fixed for fp16.
    """
    return source.is_sdxl and source.components["vae"].is_checkpoint


def _is_known_to_overflow(graph: str, source: Source, architecture: Architecture, reads_weights: bool) -> bool:
    """Tells whether this graph belongs to an SDXL VAE that overflows in fp16.

    Every full VAE's config says that it does unless it was fixed, but only SDXL's pipelines heed that.
    """
    if graph not in VAE_GRAPHS or architecture.kind != "sdxl":
        return False
    if reads_weights and is_vae_measured(source):
        return _vae_overflows(source, architecture)
    config = source.components["vae"].config
    return config.get("force_upcast", not is_tiny(config))


@cached({}, key=lambda source, architecture: source.digest("vae"))
def _vae_overflows(source: Source, architecture: Architecture) -> bool:
    """Tests the VAE for overflow. The result is cached: it takes seconds, and the memory plan and both graphs ask.

    If either half overflows, both count: on the samples, SDXL's own decoder is only just past what is safe.
    """
    return any(peak_value(load_graph(graph, source, architecture)) > FP16_SAFE_PEAK for graph in VAE_GRAPHS)
