"""Writes ONNX Runtime's fused attention out in standard operators, which TensorRT reads and fuses by itself."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

_FUSED_DOMAIN = "com.microsoft"


def write_with_plain_attention(path: Path, original: Path) -> bool:
    """Rewrites the graph at `path`, and keeps it as `original`; both use the same weights. False if none was fused."""
    model = onnx.load(path, load_external_data=False)
    if all(node.domain != _FUSED_DOMAIN for node in model.graph.node):
        return False
    types = {value.name: value.type.tensor_type for value in model.graph.value_info}
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        nodes += _written_out(node, types[node.input[0]]) if node.domain == _FUSED_DOMAIN else [node]
    opsets = [opset for opset in model.opset_import if opset.domain != _FUSED_DOMAIN]
    del model.graph.node[:], model.opset_import[:]
    model.graph.node.extend(nodes)
    model.opset_import.extend(opsets)
    path.rename(original)
    path.write_bytes(model.SerializeToString())
    return True


def _written_out(fused: onnx.NodeProto, query_type: onnx.TypeProto.Tensor) -> list[onnx.NodeProto]:
    heads, width = helper.get_node_attr_value(fused, "num_heads"), query_type.shape.dim[-1].dim_value
    nodes: list[onnx.NodeProto] = []

    def add(operator: str, *inputs: str, **attributes: object) -> str:
        name = f"{fused.output[0]}/{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], name, None, None, None, **attributes))
        return name

    def constant(array: np.ndarray) -> str:
        return add("Constant", value=numpy_helper.from_array(array))

    def by_head(tokens: str, order: list[int]) -> str:
        return add("Transpose", add("Reshape", tokens, constant(np.array([0, 0, heads, width // heads]))), perm=order)

    query, key, value = fused.input
    # Half the scaling on each side, before the product: unscaled scores overflow fp16 far sooner.
    scale = constant(np.array((width // heads) ** -0.25, helper.tensor_dtype_to_np_dtype(query_type.elem_type)))
    scores = add(
        "MatMul", add("Mul", by_head(query, [0, 2, 1, 3]), scale), add("Mul", by_head(key, [0, 2, 3, 1]), scale)
    )
    attended = add("MatMul", add("Softmax", scores, axis=-1), by_head(value, [0, 2, 1, 3]))
    add("Reshape", add("Transpose", attended, perm=[0, 2, 1, 3]), constant(np.array([0, 0, width])))
    nodes[-1].output[0] = fused.output[0]
    return nodes
