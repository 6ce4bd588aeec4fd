"""Runs the UNet's layers before the first cross-attention once for both halves of classifier-free guidance (CFG).

Up to there, an image's conditional and unconditional entries in the batch are equal. The graph finds equal neighbours
by itself, so its inputs and outputs stay as they were.
"""

from collections.abc import Collection
from copy import deepcopy

import onnx

from .editing import NodeBuilder, dims_of, needed_for, replace_nodes, value_types

_IMAGE_INPUTS = ("sample", "timestep")


def share_cfg_prefix(model: onnx.ModelProto, lora_inputs: Collection[str] = ()) -> None:
    """Rewrites the UNet in place: it drops repeated entries, runs the first layers, and repeats their results."""
    graph, types = model.graph, value_types(model)
    batch_size = dims_of(types["sample"])[0]
    shared, _ = needed_for([_first_query(graph)], graph.node)
    # Entries differ if their LoRAs do. Only these layers' factors are compared, since the whole inputs are huge.
    factors = [node.output[0] for node in shared if node.input and node.input[0] in lora_inputs]
    slicing, sliced = needed_for(factors, shared)
    shared, compared = [node for node in shared if node.output[0] not in sliced], (*_IMAGE_INPUTS, *factors)
    once = {name: f"{name}/once" for name in (*compared, *(name for node in shared for name in node.output))}

    nodes = NodeBuilder("shared_rows")
    nodes += slicing
    is_first = _differs_from_previous(nodes, compared)
    firsts = nodes.add("Reshape", nodes.add("NonZero", is_first), [-1])
    spread = nodes.add("Sub", nodes.add("CumSum", nodes.add("Cast", is_first, to=onnx.TensorProto.INT64), 0), 1)
    for name in compared:
        nodes.add("Gather", name, firsts)
        nodes.ending_in(once[name])
    for node in map(deepcopy, shared):
        node.name += "/once"
        for names in (node.input, node.output):
            names[:] = [once.get(name, name) for name in names]
        nodes.append(node)
    for node in graph.node:
        if node.output[0] in sliced:
            continue
        # A value with no batch axis, such as a shape, is computed again for the whole batch.
        if all(name in once and name in types and dims_of(types[name])[:1] == (batch_size,) for name in node.output):
            for name in node.output:
                nodes.add("Gather", once[name], spread)
                nodes.ending_in(name)
        else:
            nodes.append(node)
    replace_nodes(model, nodes)


def _first_query(graph: onnx.GraphProto) -> str:
    """Returns the name of the query of the first attention whose keys come from the text."""
    from_text = {"text"}
    for node in graph.node:
        if node.op_type == "MultiHeadAttention" and node.input[1] in from_text:
            return node.input[0]
        if node.op_type != "Shape" and from_text.intersection(node.input):
            from_text.update(node.output)
    raise ValueError("the UNet has no cross-attention")


def _differs_from_previous(nodes: NodeBuilder, compared: Collection[str]) -> str:
    """Adds nodes that tell, for each entry of the batch, whether it differs from the one before."""
    add = nodes.add
    entries = add("Concat", *(add("Flatten", name) for name in compared), axis=1)
    is_equal = add("Equal", add("Slice", entries, [1], [2**31]), add("Slice", entries, [0], [-1]))
    all_equal = add("ReduceMin", add("Cast", is_equal, to=onnx.TensorProto.INT32), [1], keepdims=0)
    return add("Concat", [True], add("Not", add("Cast", all_equal, to=onnx.TensorProto.BOOL)), axis=0)
