"""Which engines can run which model in which precision, before any question of what fits."""

from dataclasses import replace

from ...pipeline.engines import ENGINE_TITLES, TORCH
from ...pipeline.models.architecture import Architecture
from ...pipeline.models.transformer import TRANSFORMERS
from ..errors import ExportError
from ..settings import ExportSettings
from ..target import AUTO
from .search import PlanConstraints
from .sizes import ModelSizes


def with_torch_only_graphs(
    constraints: PlanConstraints, sizes: ModelSizes, precision: str, on_gpu: bool
) -> PlanConstraints:
    """Adds what only PyTorch can do: hold a transformer's weights in 8 bits, or in 16 while it computes in fp32."""
    if sizes.architecture.denoisers != TRANSFORMERS:
        return constraints
    never_compiled = frozenset(sizes.architecture.torch_only_graphs)
    # A CPU's ONNX files are always fp32.
    is_fp32 = precision == "fp32" or not on_gpu
    if precision == "int8" or (is_fp32 and "transformer" in sizes.too_large_for_fp32):
        never_compiled |= set(TRANSFORMERS)
    return replace(constraints, never_compiled=never_compiled, is_quantized=precision == "int8")


def check_engine_choice(settings: ExportSettings, constraints: PlanConstraints, architecture: Architecture) -> None:
    """Raises ExportError if the engine that the user named can't run this model in this precision."""
    target, engine, precision = settings.target, settings.engine, settings.precision
    if architecture.denoisers != TRANSFORMERS:
        if precision == "bf16" and target.on_gpu:
            raise ExportError(f"On {target.name}, bf16 is for SD 3, FLUX and Z-Image; leave out --precision")
        if engine not in (engines := target.engines_for(precision)):
            raise ExportError(f"For a UNet on {target.name}, {precision} needs {engines[-1]}; pass another --engine")
    elif settings.is_engine_fixed and engine not in (TORCH, AUTO) and "transformer" in constraints.never_compiled:
        reason = "has no 8-bit weights" if precision == "int8" else "would hold all its weights in fp32"
        raise ExportError(f"For this transformer, {ENGINE_TITLES[engine]} {reason}; leave out --engine")
