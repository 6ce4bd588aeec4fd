"""Which precision each graph gets: first from the configs, and then from the values that its weights make."""

import math

from ...client.reporting import Report
from ...pipeline.models.architecture import VAE_GRAPHS, Architecture
from ...pipeline.models.modules import GraphModule
from ..freeing import free_large_blocks_at_once, release_memory
from ..settings import ExportSettings
from ..sources.source import Source, is_tiny
from .graphs import load_graph
from .overflow import FP16_SAFE_PEAK, peak_value

# By a VAE's digest: whether it overflows. The plan and both of its graphs ask, and measuring takes seconds.
_measured_vaes: dict[str, bool] = {}


def precision_of(graph: str, settings: ExportSettings) -> str:
    """The UNet does most of the work, and the others would lose more than they gain."""
    wanted, usual = settings.precision, settings.target.precisions[0]
    if graph != "unet" and (wanted == "int8" or (wanted == "bf16" and graph in ("text_encoder", "safety_checker"))):
        return usual
    return wanted


def expected_precisions(
    source: Source, architecture: Architecture, settings: ExportSettings, reads_weights: bool = False
) -> dict[str, str]:
    """By graph, as far as the configs tell. With `reads_weights`, a VAE that has no config to tell is measured."""
    whole = {cached: graph for graph, cached in architecture.cached_denoisers.items()}
    precisions = {graph: precision_of(whole.get(graph, graph), settings) for graph in architecture.graphs}
    for graph, precision in precisions.items():
        if precision == "fp16" and _is_known_to_overflow(graph, source, architecture, reads_weights):
            precisions[graph] = "fp32"
    return precisions


def load_in_safe_precision(
    graph: str, source: Source, architecture: Architecture, wanted: str, report: Report
) -> tuple[GraphModule, str]:
    """Returns the precision that it can take. Its weights are in fp32, but for a denoiser that can take fp16."""
    report("loading")
    release_memory()
    half = wanted == "fp16" and graph in architecture.denoisers
    if half:
        free_large_blocks_at_once()
    module = load_graph(graph, source, architecture, half)
    if wanted != "fp16":
        return module, wanted
    if _is_known_to_overflow(graph, source, architecture, reads_weights=True):
        report("kept in fp32, since SDXL's VAE overflows in fp16; --vae takes one that was mended for it")
        return module, "fp32"
    peak = peak_value(module)
    if peak <= FP16_SAFE_PEAK:
        return module, wanted
    if math.isfinite(peak):
        report(f"kept in fp32, since its values reach {peak:,.0f} and fp16 ends at 65,504")
    else:
        report("kept in fp32, since its values are past fp16's range")
    if half:
        del module
        release_memory()
        module = load_graph(graph, source, architecture)
    return module, "fp32"


def is_vae_measured(source: Source) -> bool:
    """One from a single file has borrowed SDXL's config, which says nothing of whether it was mended for fp16."""
    return "text_encoder_2" in source.components and source.components["vae"].is_checkpoint


def _is_known_to_overflow(graph: str, source: Source, architecture: Architecture, reads_weights: bool) -> bool:
    """Every full VAE says that it fails in fp16 unless it was mended, but only SDXL's pipelines heed that."""
    if graph not in VAE_GRAPHS or architecture.kind != "sdxl":
        return False
    if reads_weights and is_vae_measured(source):
        return _vae_overflows(source, architecture)
    config = source.components["vae"].config
    return config.get("force_upcast", not is_tiny(config))


def _vae_overflows(source: Source, architecture: Architecture) -> bool:
    """Either half counts for both: on the samples, SDXL's own decoder is only just past what is safe."""
    digest = source.digest("vae")
    if digest not in _measured_vaes:
        peaks = (peak_value(load_graph(graph, source, architecture)) for graph in VAE_GRAPHS)
        _measured_vaes[digest] = any(peak > FP16_SAFE_PEAK for peak in peaks)
    return _measured_vaes[digest]
