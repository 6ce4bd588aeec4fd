"""Writes ONNX Runtime's fused attention out in standard operators, which TensorRT reads and fuses by itself."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from .editing import NodeBuilder, read_graph, replace_nodes, value_types, write_graph

_FP16, _FP32 = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
_FUSED_DOMAIN = "com.microsoft"
# The fused operator's optional input that has a 1 for each key that is attended to.
_MASK_INPUT = 4
# Scores that would overflow fp16 are computed this many times too small. A power of two, so that nothing is rounded.
UPCAST_HEADROOM = 256


def write_with_plain_attention(path: Path, original: Path) -> None:
    """Rewrites the graph at `path`, if any attention is fused, and keeps it as `original`. They share the weights."""
    model = read_graph(path)
    if all(node.domain != _FUSED_DOMAIN for node in model.graph.node):
        return
    types = value_types(model)
    # This maps each tensor that is a cast of an fp16 tensor to that fp16 tensor.
    fp16_sources = {
        node.output[0]: node.input[0]
        for node in model.graph.node
        if node.op_type == "Cast" and node.input[0] in types and types[node.input[0]].elem_type == _FP16
    }
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        if node.domain == _FUSED_DOMAIN:
            nodes += _written_out(node, types[node.input[0]], fp16_sources)
        else:
            nodes.append(node)
    replace_nodes(model, nodes)
    # Unless it is told that the text has the latents' batch size, TensorRT fuses no attention between the two.
    for tensor in model.graph.input:
        tensor.type.tensor_type.shape.dim[0].dim_param = "rows"
    opsets = [opset for opset in model.opset_import if opset.domain != _FUSED_DOMAIN]
    del model.opset_import[:]
    model.opset_import.extend(opsets)
    path.rename(original)
    write_graph(model, path)


def _written_out(fused: onnx.NodeProto, query_type: onnx.TypeProto.Tensor, fp16_sources: dict[str, str]) -> NodeBuilder:
    """Returns the standard operators that compute one fused attention node."""
    heads, width = helper.get_node_attr_value(fused, "num_heads"), query_type.shape.dim[-1].dim_value
    nodes = NodeBuilder(fused.output[0])
    add = nodes.add

    def by_head(tokens: str, order: list[int]) -> str:
        return add("Transpose", add("Reshape", tokens, [0, 0, heads, width // heads]), perm=order)

    def scores_of(query: str, key: str, scale: np.ndarray) -> str:
        # Half the scaling on each side, before the product: unscaled scores overflow fp16 far sooner.
        queries, keys = by_head(query, [0, 2, 1, 3]), by_head(key, [0, 2, 3, 1])
        return add("MatMul", add("Mul", queries, scale), add("Mul", keys, scale))

    scale = (width // heads) ** -0.25
    if query_type.elem_type == _FP32 and all(name in fp16_sources for name in fused.input):
        # SD 2.1's upcast attention. TensorRT fuses no product in fp32, and its scores would take 27 GB at 768x1536.
        # So the products stay in fp16, scaled down, and only the softmax sees the true scores, in fp32.
        query, key, value = (fp16_sources[name] for name in fused.input)
        small_scores = scores_of(query, key, np.array(scale * UPCAST_HEADROOM**-0.5, np.float16))
        scores = add("Mul", add("Cast", small_scores, to=_FP32), np.array(UPCAST_HEADROOM, np.float32))
        weights = add("Cast", add("Softmax", scores, axis=-1), to=_FP16)
        attended = add("Cast", add("MatMul", weights, by_head(value, [0, 2, 1, 3])), to=_FP32)
    else:
        query, key, value = fused.input[:3]
        dtype = helper.tensor_dtype_to_np_dtype(query_type.elem_type)
        scores = scores_of(query, key, np.array(scale, dtype))
        if len(fused.input) > _MASK_INPUT:
            is_seen = add("Unsqueeze", add("Cast", fused.input[_MASK_INPUT], to=onnx.TensorProto.BOOL), [1, 2])
            scores = add("Add", scores, add("Where", is_seen, np.array(0, dtype), np.array(-np.inf, dtype)))
        attended = add("MatMul", add("Softmax", scores, axis=-1), by_head(value, [0, 2, 1, 3]))
    add("Reshape", add("Transpose", attended, perm=[0, 2, 1, 3]), [0, 0, width])
    return nodes.ending_in(fused.output[0])
