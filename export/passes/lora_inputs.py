"""Gives a graph its LoRA inputs: each layer gets the two thin products that add a LoRA's output to its own.

Tracing leaves only a marker after each layer, because tracing the products too would be slow and would leave many
more nodes. pipeline/loras/layout.py describes the inputs.
"""

import itertools

import numpy as np
import onnx
from onnx import helper

from ...pipeline.loras.layout import LoraLayer, LoraLayout
from .editing import NodeBuilder, attributes_of, dims_of, replace_nodes, value_types

# A marker takes a layer's input and output, and has the attributes `layer`, `stride` and `padding`.
MARKER_DOMAIN, MARKER = "sdtriton", "Lora"
_END = 2**31 - 1


def add_lora_inputs(model: onnx.ModelProto, layout: LoraLayout, input_names: list[str]) -> None:
    """Adds these inputs, and replaces each marker with standard operators.

    The last of them is an `Add`, whose `doc_string` names its LoRA input for later passes.
    """
    graph, types = model.graph, value_types(model)
    input_type = helper.np_dtype_to_tensor_dtype(np.dtype(layout.dtype))
    batch_size = dims_of(graph.input[0].type.tensor_type)[0]
    for name in input_names:
        dims = batch_size, f"{name}_rank", layout.widths[name]
        graph.input.append(helper.make_tensor_value_info(name, input_type, dims))

    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        if node.domain == MARKER_DOMAIN:
            nodes += _written_out(node, layout, input_type, types[node.output[0]])
        else:
            nodes.append(node)
    replace_nodes(model, nodes)
    opsets = [opset for opset in model.opset_import if opset.domain != MARKER_DOMAIN]
    del model.opset_import[:]
    model.opset_import.extend(opsets)


def _written_out(
    marker: onnx.NodeProto, layout: LoraLayout, input_type: int, output_type: onnx.TypeProto.Tensor
) -> NodeBuilder:
    attributes, (source, output) = attributes_of(marker), marker.input
    layer, nodes = layout.layers[attributes["layer"].decode()], NodeBuilder(f"{marker.output[0]}/lora")

    def factor(columns: slice) -> str:
        sliced = nodes.add("Slice", layer.input_name, [columns.start], [columns.stop], [2])
        if output_type.elem_type == input_type:
            return sliced
        return nodes.add("Cast", sliced, to=output_type.elem_type)

    down, up = factor(layer.down), factor(layer.up)
    if len(layer.weight_shape) == 2:
        added = _linear(nodes, source, down, up, has_tokens=len(dims_of(output_type)) == 3)
    else:
        hidden = _convolve(nodes, source, down, layer, attributes["stride"], attributes["padding"])
        added = nodes.add("MatMul", nodes.add("Transpose", up, perm=[0, 2, 1]), hidden)
        added = nodes.add("Reshape", added, nodes.add("Shape", output))
    nodes.add("Add", output, added)
    nodes[-1].doc_string = layer.input_name
    return nodes.ending_in(marker.output[0])


def _linear(nodes: NodeBuilder, tokens: str, down: str, up: str, has_tokens: bool) -> str:
    if not has_tokens:
        return nodes.add("Squeeze", _linear(nodes, nodes.add("Unsqueeze", tokens, [1]), down, up, True), [1])
    return nodes.add("MatMul", nodes.add("MatMul", tokens, nodes.add("Transpose", down, perm=[0, 2, 1])), up)


def _convolve(nodes: NodeBuilder, pixels: str, down: str, layer: LoraLayer, stride: int, padding: int) -> str:
    """Convolves each entry of the batch with its own `down`, and returns [batch, rank, pixels].

    `Conv` has one kernel for the whole batch. So a matrix product applies each of the kernel's positions everywhere,
    and the results are shifted and summed.
    """
    add, (_, channels, side, _) = nodes.add, layer.weight_shape
    flat = add("Reshape", pixels, [0, channels, -1])
    if side == 1:
        return add("MatMul", down, flat)
    products = add("MatMul", add("Reshape", down, [0, -1, channels]), flat)
    shape = add("Concat", add("Shape", down, end=2), [side * side], add("Shape", pixels, start=2), axis=0)
    padded = add("Pad", add("Reshape", products, shape), [0, 0, 0, padding, padding] * 2)
    shifted = []
    for position, (row, column) in enumerate(itertools.product(range(side), repeat=2)):
        ends = [start + 1 - side or _END for start in (row, column)]
        shifted.append(
            add("Slice", padded, [position, row, column], [position + 1, *ends], [2, 3, 4], [1, stride, stride])
        )
    return add("Reshape", add("Sum", *shifted), [0, 0, -1])
