"""Runs the UNet's layers before the first cross-attention once for a picture's two guidance rows.

Up to there the rows are equal. The graph finds equal neighbours by itself, so its tensors stay as they were.
"""

from copy import deepcopy

import onnx

from .editing import NodeBuilder, dims_of, needed_for, replace_nodes, value_types

_IMAGE_INPUTS = ("sample", "timestep")


def share_cfg_prefix(model: onnx.ModelProto) -> None:
    graph, types = model.graph, value_types(model)
    rows = dims_of(types["sample"])[0]
    shared, _ = needed_for([_first_query(graph)], graph.node)
    once = {name: f"{name}/once" for name in (*_IMAGE_INPUTS, *(name for node in shared for name in node.output))}

    nodes = NodeBuilder("shared_rows")
    is_first = _differs_from_last_row(nodes)
    firsts = nodes.add("Reshape", nodes.add("NonZero", is_first), [-1])
    spread = nodes.add("Sub", nodes.add("CumSum", nodes.add("Cast", is_first, to=onnx.TensorProto.INT64), 0), 1)
    for name in _IMAGE_INPUTS:
        nodes.add("Gather", name, firsts)
        nodes.ending_in(once[name])
    for node in map(deepcopy, shared):
        node.name += "/once"
        for names in (node.input, node.output):
            names[:] = [once.get(name, name) for name in names]
        nodes.append(node)
    for node in graph.node:
        # What is not a tensor of rows, such as a shape, is worked out again for all the rows.
        if all(name in once and name in types and dims_of(types[name])[:1] == (rows,) for name in node.output):
            for name in node.output:
                nodes.add("Gather", once[name], spread)
                nodes.ending_in(name)
        else:
            nodes.append(node)
    replace_nodes(model, nodes)


def _first_query(graph: onnx.GraphProto) -> str:
    """Of the first attention whose keys come from the text."""
    from_text = {"text"}
    for node in graph.node:
        if node.op_type == "MultiHeadAttention" and node.input[1] in from_text:
            return node.input[0]
        if node.op_type != "Shape" and from_text.intersection(node.input):
            from_text.update(node.output)
    raise ValueError("the UNet has no cross-attention")


def _differs_from_last_row(nodes: NodeBuilder) -> str:
    add = nodes.add
    rows = add("Concat", *(add("Flatten", name) for name in _IMAGE_INPUTS), axis=1)
    is_equal = add("Equal", add("Slice", rows, [1], [2**31]), add("Slice", rows, [0], [-1]))
    all_equal = add("ReduceMin", add("Cast", is_equal, to=onnx.TensorProto.INT32), [1], keepdims=0)
    return add("Concat", [True], add("Not", add("Cast", all_equal, to=onnx.TensorProto.BOOL)), axis=0)
