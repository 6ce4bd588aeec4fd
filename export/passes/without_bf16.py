"""Makes a graph in bf16 compute in fp32, since ONNX Runtime has no bf16 kernels for a CPU."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .editing import read_graph, write_graph

_BF16, _FP32 = onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT


def write_without_bf16(path: Path, copy: Path) -> None:
    """Writes the graph at `path` as `copy`, in the same folder. They share the weights, which stay in bf16."""
    model = read_graph(path)
    graph, casts = model.graph, []
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == _BF16:
                attribute.i = _FP32
            elif attribute.t.data_type == _BF16:
                attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.float32)))
    for weight in graph.initializer:
        if weight.data_type == _BF16:
            casts.append(helper.make_node("Cast", [f"{weight.name}/bf16"], [weight.name], to=_FP32))
            weight.name += "/bf16"
    for value in graph.value_info:
        if value.type.tensor_type.elem_type == _BF16:
            value.type.tensor_type.elem_type = _FP32
    nodes = [*casts, *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)
    write_graph(model, copy)
