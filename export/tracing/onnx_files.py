"""Writes a graph as ONNX, and checks the file against PyTorch."""

from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from ...pipeline.engines import OUTPUT, Engine
from ...pipeline.engines.opening import run_arrays
from ...pipeline.models.modules import GraphModule
from ...pipeline.models.sd import CACHED_UNETS
from ...pipeline.spec.graph_inputs import Arrays, output_shapes
from ...pipeline.spec.profiles import Shape
from ..errors import ExportError, GraphError
from .differences import largest_error, relative_error
from .graphs import dynamic_axes, sample_inputs
from .rewrites import rewrite_for_export
from .upcasting import UpcastToFp32

# Raise it when a change here, in pipeline/models/, rewrites.py or passes/ should rebuild users' graphs.
RECIPE_VERSION = 2
# The newest that TensorRT builds at every head size.
_OPSET = 20
# Sides that don't halve evenly, or the traced UNet would take only multiples of 64 px.
_TRACED_SHAPE = Shape(batch_size=2, latent_height=19, latent_width=22, text_chunks=1)
_CHECKED_SHAPES = (Shape(1, 16, 8, 1), Shape(3, 11, 13, 2))
_TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 0.1, "int8": 0.5}


class Reference(NamedTuple):
    inputs: Arrays
    outputs: Arrays


def compute_references(graph: GraphModule) -> list[Reference]:
    references = []
    for shape in _CHECKED_SHAPES:
        inputs = dict(zip(graph.input_names, sample_inputs(graph, shape), strict=True))
        with UpcastToFp32():
            outputs = graph.compute(inputs, list(output_shapes(graph.name, shape, graph.architecture)))
        references.append(
            Reference(*({name: each.numpy() for name, each in part.items()} for part in (inputs, outputs)))
        )
    return references


def write_onnx(graph: GraphModule, path: Path) -> None:
    """Leaves `graph` rewritten, and no longer runnable."""
    rewrite_for_export(graph)
    inputs, shapes = sample_inputs(graph, _TRACED_SHAPE), torch.export.ShapesCollection()
    for tensor, axes in zip(inputs, dynamic_axes(graph).values(), strict=True):
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    program = torch.onnx.export(
        graph,
        inputs,
        input_names=graph.input_names,
        output_names=["output"],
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


def check_graph(name: str, engine: Engine, references: list[Reference], precision: str = "fp32") -> float:
    """The largest error, as a share of the output's largest value. For int8, the mean of the relative errors."""
    tolerance, errors = _TOLERANCES[precision], []
    for inputs, outputs in references:
        if name in CACHED_UNETS.values():
            # Given this very call's features, it must give what the whole UNet does.
            inputs, outputs = {**inputs, "features": outputs["features"]}, {key: outputs[key] for key in OUTPUT}
        if not np.isfinite(outputs["output"]).all():
            raise ExportError(f"The {name} gives NaN in PyTorch itself, so its weights are damaged; fetch them again")
        for key, output in run_arrays(engine, inputs, list(outputs)).items():
            expected = outputs[key]
            error = relative_error(output, expected) if precision == "int8" else largest_error(output, expected)
            if not error <= tolerance:
                fix = (
                    "the library versions in sdtriton's constraints.txt" if precision == "fp32" else "--precision fp32"
                )
                raise GraphError(
                    f"The exported {name} differs from PyTorch by {error:.2g} (limit {tolerance}) at output shape "
                    f"{expected.shape}",
                    f"try {fix}",
                )
            if key in OUTPUT:
                errors.append(error)
    return fmean(errors) if precision == "int8" else max(errors)
