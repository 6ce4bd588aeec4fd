"""Writes a graph as ONNX, and checks the file against PyTorch."""

from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from ...pipeline.engines import OUTPUT, Engine, Tensors
from ...pipeline.engines.opening import run_arrays
from ...pipeline.loras.layout import ALIGNMENT, UNUSED_RANK
from ...pipeline.models.modules import GraphModule
from ...pipeline.spec import graph_inputs
from ...pipeline.spec.graph_inputs import Arrays, output_shapes
from ...pipeline.spec.profiles import Shape
from ..errors import ExportError, GraphError
from .differences import largest_error, relative_error
from .graphs import dynamic_axes, sample_inputs
from .rewrites import mark_lora_layers, rewrite_for_export
from .upcasting import UpcastToFp32

# Raise it when a change here, in pipeline/models/, rewrites.py or passes/ should rebuild users' graphs.
RECIPE_VERSION = 2
# This is the newest opset that TensorRT builds at every head size.
_OPSET = 20
# The sides must not halve evenly, or the traced UNet would take only multiples of 64 px.
_TRACED_SHAPE = Shape(batch_size=2, latent_height=19, latent_width=22, text_chunks=1, reference_tokens=6)
# Each shape, and the rank of any LoRA inputs.
_CHECKED_CALLS = ((Shape(1, 16, 8, 1), UNUSED_RANK), (Shape(3, 11, 13, 2, 9), ALIGNMENT))
_TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 0.1, "int8": 0.5}


class Reference(NamedTuple):
    """One call's inputs, and the outputs that an exported graph should give for them."""

    inputs: Arrays
    outputs: Arrays


def compute_references(graph: GraphModule) -> list[Reference]:
    """Runs the PyTorch module in fp32 at a few shapes, for `check_graph` to compare with."""
    references = []
    for shape, lora_rank in _CHECKED_CALLS:
        arrays = graph_inputs.sample_inputs(graph.name, shape, graph.architecture, lora_rank=lora_rank)
        inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
        with UpcastToFp32():
            outputs = graph.compute(inputs, list(output_shapes(graph.name, shape, graph.architecture)))
        references.append(Reference(_as_arrays(inputs), _as_arrays(outputs)))
    return references


def _as_arrays(tensors: Tensors) -> Arrays:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def write_onnx(graph: GraphModule, path: Path) -> None:
    """Traces the module to an ONNX file. This rewrites the module, which can't be run afterwards."""
    mark_lora_layers(graph)
    rewrite_for_export(graph)
    inputs, shapes = sample_inputs(graph, _TRACED_SHAPE), torch.export.ShapesCollection()
    for tensor, axes in zip(inputs, dynamic_axes(graph).values(), strict=True):
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    program = torch.onnx.export(
        graph,
        inputs,
        input_names=graph.input_names,
        output_names=list(graph.output_names),
        dynamic_shapes=shapes.dynamic_shapes(graph, inputs),
        opset_version=_OPSET,
        verbose=False,
        optimize=False,
    )
    # Optimising replaces some weights, so they are listed before it and after.
    weights = list(program.model.graph.initializers.values())
    program.optimize()
    weights += program.model.graph.initializers.values()
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths in them.
    path.parent.mkdir(parents=True)
    program.save(path, external_data=True)
    # onnxscript's rewrite rules keep the last graph that they saw, which would keep all the weights in memory.
    for value in weights:
        value.const_value = None


def check_graph(
    name: str, engine: Engine, references: list[Reference], precision: str = "fp32", is_cached: bool = False
) -> float:
    """Compares an engine's outputs with the references, and raises GraphError if they differ too much.

    It returns the largest error, as a share of the output's largest value. For int8 it returns the mean relative error.
    """
    tolerance, errors = _TOLERANCES[precision], []
    measure_error = relative_error if precision == "int8" else largest_error
    for inputs, outputs in references:
        if is_cached:
            # Given this very call's features, it must give what the whole denoiser does.
            inputs, outputs = {**inputs, "features": outputs["features"]}, {key: outputs[key] for key in OUTPUT}
        if not np.isfinite(outputs["output"]).all():
            raise ExportError(f"The {name} gives NaN in PyTorch itself, so its weights are damaged; fetch them again")
        for key, output in run_arrays(engine, inputs, list(outputs)).items():
            expected = outputs[key]
            error = measure_error(output, expected)
            if not error <= tolerance:
                fix = "--precision fp32"
                if precision == "fp32":
                    fix = "the library versions in sdtriton's constraints.txt"
                raise GraphError(
                    f"The exported {name} differs from PyTorch by {error:.2g} (limit {tolerance}) at output shape "
                    f"{expected.shape}",
                    f"try {fix}",
                )
            if key in OUTPUT:
                errors.append(error)
    return fmean(errors) if precision == "int8" else max(errors)
