"""Writes ONNX Runtime's fused attention out in standard operators, which TensorRT reads and fuses by itself."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from .editing import Nodes, read_graph, replace_nodes, value_types, write_graph

_FUSED_DOMAIN = "com.microsoft"


def write_with_plain_attention(path: Path, original: Path) -> None:
    """Rewrites the graph at `path`, if any attention is fused, and keeps it as `original`. They share the weights."""
    model = read_graph(path)
    if all(node.domain != _FUSED_DOMAIN for node in model.graph.node):
        return
    types = value_types(model)
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        nodes += _written_out(node, types[node.input[0]]) if node.domain == _FUSED_DOMAIN else [node]
    replace_nodes(model, nodes)
    opsets = [opset for opset in model.opset_import if opset.domain != _FUSED_DOMAIN]
    del model.opset_import[:]
    model.opset_import.extend(opsets)
    path.rename(original)
    write_graph(model, path)


def _written_out(fused: onnx.NodeProto, query_type: onnx.TypeProto.Tensor) -> Nodes:
    heads, width = helper.get_node_attr_value(fused, "num_heads"), query_type.shape.dim[-1].dim_value
    nodes = Nodes(fused.output[0])
    add = nodes.add

    def by_head(tokens: str, order: list[int]) -> str:
        return add("Transpose", add("Reshape", tokens, [0, 0, heads, width // heads]), perm=order)

    query, key, value = fused.input
    # Half the scaling on each side, before the product: unscaled scores overflow fp16 far sooner.
    scale = np.array((width // heads) ** -0.25, helper.tensor_dtype_to_np_dtype(query_type.elem_type))
    scores = add(
        "MatMul", add("Mul", by_head(query, [0, 2, 1, 3]), scale), add("Mul", by_head(key, [0, 2, 3, 1]), scale)
    )
    attended = add("MatMul", add("Softmax", scores, axis=-1), by_head(value, [0, 2, 1, 3]))
    add("Reshape", add("Transpose", attended, perm=[0, 2, 1, 3]), [0, 0, width])
    return nodes.ending_in(fused.output[0])
