"""Checks a graph's engine against the model that the graph was made from: PyTorch's, in fp32 on the CPU."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ....pipeline.engines import OUTPUT, Engine, Tensors
from ....pipeline.engines.device import Device
from ....pipeline.engines.opening import run_arrays
from ....pipeline.engines.torch_engine import DTYPES, load_stored_component
from ....pipeline.loras.layout import ALIGNMENT
from ....pipeline.spec.graph_inputs import output_shapes, sample_inputs
from ....pipeline.spec.manifest import GRAPH_FILE, Manifest, model_name
from ....pipeline.spec.profiles import Shape
from ...errors import GraphError
from ...tracing.checking_engine import CheckingEngine
from ...tracing.differences import relative_error
from ...tracing.upcasting import UpcastToFp32

# As a share of the output's root mean square. fp16's rounding stays well below it, and a wrong layer goes far above.
_TOLERANCE = 0.03
# bf16 rounds eight times as coarsely as fp16, and 8-bit weights about as coarsely again.
_BF16_TOLERANCE = 0.1
# The sides are odd, so that none halves evenly, and small, for the CPU's sake. The batch is larger than one image's,
# so that the profile for batches is reached.
_COMPARED_SHAPE = Shape(batch_size=4, latent_height=11, latent_width=9, text_chunks=2, reference_tokens=9)


class _StoredModel:
    """An engine that runs the stored PyTorch weights, which have been through neither ONNX nor a compiler."""

    def __init__(self, graph: str, manifest: Manifest, repository: Path) -> None:
        architecture, components = manifest.architecture, {}
        for name in architecture.components_of(graph):
            # Only a denoiser is too large to hold in fp32.
            dtype = DTYPES[manifest.weights[name].precision] if graph in architecture.denoisers else torch.float32
            components[name] = load_stored_component(manifest, repository, name, dtype)
        self._module = architecture.make_module(graph, components)

    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        with torch.no_grad(), UpcastToFp32():
            return self._module.compute(inputs, outputs)


def open_reference(graph: str, manifest: Manifest, repository: Path) -> Engine:
    """Opens the model that a graph's engine is checked against.

    That is PyTorch's, or in two cases the graph's ONNX file, which export has checked against it. A pipeline of
    manifest format 1 has no PyTorch weights. And int8 is calibrated for real images: on this check's random inputs it
    differs from the float model whatever engine runs it.
    """
    if manifest.weights and manifest.graphs[graph].precision != "int8":
        return _StoredModel(graph, manifest, repository)
    return CheckingEngine(repository / model_name(manifest.name, graph) / GRAPH_FILE)


def check_engine(graph: str, engine: Engine, reference: Engine, manifest: Manifest, device: Device) -> float:
    """Returns the engine's largest error, and raises GraphError if it is too large.

    Every profile is run at its bounds, and compared with the reference at one shape.
    """
    record, architecture = manifest.graphs[graph], manifest.architecture
    fix = "try another --engine" if record.precision == "fp32" else "export with --precision fp32"
    tolerance = _BF16_TOLERANCE if record.precision == "bf16" or graph in manifest.quantized else _TOLERANCE
    if record.precision == "int8":
        # Two int8 engines round differently, and each is about as far from the float model as export measured.
        tolerance += 2 * record.error
    errors = []
    for profile in manifest.profiles[graph]:
        for shape in profile.shapes:
            output = run_arrays(engine, sample_inputs(graph, shape, architecture), device=device)["output"]
            if not np.isfinite(output).all():
                raise GraphError(f"The {graph} gives NaN on this GPU", fix)
        shape = profile.nearest(_COMPARED_SHAPE)
        names = list(output_shapes(graph, shape, architecture))
        # Three sets of inputs, so that a CUDA graph is recorded and replayed too.
        for seed in range(3):
            inputs = sample_inputs(graph, shape, architecture, seed, lora_rank=ALIGNMENT)
            outputs = run_arrays(engine, inputs, names, device)
        for name, expected in run_arrays(reference, inputs, names).items():
            error = relative_error(outputs[name], expected)
            if not error <= tolerance:
                raise GraphError(f"On this GPU the {graph}'s {name} is off by {error:.2g} (limit {tolerance:.2g})", fix)
            errors.append(error)
    return max(errors)
