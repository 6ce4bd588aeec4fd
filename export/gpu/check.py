"""Checks a graph on the GPU against the same graph on the CPU, which export checked against PyTorch."""

import numpy as np

from ...pipeline.engines import Engine
from ...pipeline.engines.device import Device
from ...pipeline.engines.opening import run_arrays
from ...pipeline.spec.graph_inputs import sample_inputs
from ...pipeline.spec.manifest import Manifest
from ...pipeline.spec.profiles import Shape
from ..differences import relative_error
from ..errors import ExportError

# Of the output's root mean square. fp16's rounding stays well below it, and a wrong layer goes far above.
_TOLERANCE = 0.03
# Odd, so that no side halves evenly, and small, for the CPU's sake.
_COMPARED_SHAPE = Shape(rows=2, latent_height=11, latent_width=9, text_chunks=2)


def check_engine(graph: str, engine: Engine, reference: Engine, manifest: Manifest, device: Device) -> float:
    """The largest error. Every profile is compared at one shape, and run at its bounds."""
    record = manifest.graphs[graph]
    cure = "try the other --engine" if record.precision == "fp32" else "export with --precision fp32"
    # Two int8 engines round differently, so each may be as far from the other as both are from the float graph.
    tolerance = _TOLERANCE + (2 * record.error if record.precision == "int8" else 0)
    errors = []
    for profile in manifest.profiles[graph]:
        for shape in profile.shapes:
            if not np.isfinite(
                run_arrays(engine, sample_inputs(graph, shape, manifest.architecture), device=device)["output"]
            ).all():
                raise ExportError(f"The {graph} gives NaN on this GPU; {cure}")
        shape = profile.nearest(_COMPARED_SHAPE)
        # Three sets of inputs, so that a CUDA graph is recorded and replayed too.
        for seed in range(3):
            inputs = sample_inputs(graph, shape, manifest.architecture, seed)
            output = run_arrays(engine, inputs, device=device)["output"]
        error = relative_error(output, run_arrays(reference, inputs)["output"])
        if not error <= tolerance:
            raise ExportError(
                f"On this GPU the {graph} differs from the CPU by {error:.2g} (limit {tolerance:.2g}); {cure}"
            )
        errors.append(error)
    return max(errors)
