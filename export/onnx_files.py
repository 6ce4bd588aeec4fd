"""Writes a graph as ONNX, and checks the file against PyTorch."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..runtime.engines.onnx_runtime import OnnxEngine
from ..runtime.profiles import Shape
from .errors import ExportError
from .graphs import Graph
from .rewrites import rewrite_for_export

# Raise it when a change here, in graphs.py, rewrites.py or plain_attention.py should rebuild users' graphs.
RECIPE_VERSION = 1
# The newest that TensorRT builds at every head size.
_OPSET = 20
# Sides that don't halve evenly, or the traced UNet would take only multiples of 64 px.
_TRACED_SHAPE = Shape(rows=2, latent_height=18, latent_width=22, text_chunks=1)
_CHECKED_SHAPES = (Shape(1, 16, 8, 1), Shape(3, 11, 13, 2))
_TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2}


class Reference(NamedTuple):
    inputs: dict[str, np.ndarray]
    output: np.ndarray


def compute_references(graph: Graph) -> list[Reference]:
    torch.manual_seed(0)
    references = []
    for shape in _CHECKED_SHAPES:
        inputs = graph.sample_inputs(shape)
        arrays = {name: tensor.numpy() for name, tensor in zip(graph.dynamic_axes, inputs, strict=True)}
        references.append(Reference(arrays, graph(*inputs).numpy()))
    return references


def write_onnx(graph: Graph, path: Path) -> None:
    """Leaves `graph` rewritten, and no longer runnable."""
    rewrite_for_export(graph)
    program = torch.onnx.export(
        graph,
        graph.sample_inputs(_TRACED_SHAPE),
        input_names=list(graph.dynamic_axes),
        output_names=["output"],
        dynamic_shapes=[dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in graph.dynamic_axes.values()],
        opset_version=_OPSET,
        verbose=False,
    )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths in them.
    path.parent.mkdir(parents=True)
    program.save(path, external_data=True)


def check_onnx(name: str, path: Path, references: list[Reference], precision: str = "fp32") -> float:
    """The largest error, as a share of the output's largest value, in ONNX Runtime on the CPU."""
    engine, tolerance = OnnxEngine(name, path), _TOLERANCES[precision]
    errors = []
    for inputs, expected in references:
        if not np.isfinite(expected).all():
            raise ExportError(f"The {name} gives NaN in PyTorch itself, so its weights are damaged; fetch them again")
        output = engine.run(inputs)
        same_shape = output.shape == expected.shape
        error = np.abs(output - expected).max() / max(np.abs(expected).max(), 1e-6) if same_shape else np.inf
        if not error <= tolerance:
            raise ExportError(
                f"The exported {name} differs from PyTorch by {error:.2g} (limit {tolerance}) at output shape "
                f"{expected.shape}; try the library versions in sdtriton's constraints.txt"
            )
        errors.append(float(error))
    return max(errors)
