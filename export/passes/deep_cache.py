"""Cuts the UNet for `cache_interval`, at the shallowest branch of DeepCache (Ma, Fang and Wang, CVPR 2024).

A transformer's trace outputs its features already, and is cut in the same way.

The UNet's last layer on the way up joins the first convolution's output to the features from all that lies deeper.
Those change slowly from step to step, so a graph that takes them as an input need only run the two ends.
"""

from copy import deepcopy

import onnx
from onnx import helper

from .editing import attributes_of, dims_of, replace_nodes, value_types

_FEATURES = "features"


def add_features_output(unet: onnx.ModelProto) -> None:
    """Makes the UNet output its deep features too, for the cached UNet to take on later steps."""
    types = value_types(unet)
    # The last concatenation of feature maps is the shallowest skip connection.
    skip_connections = [
        node.input[0]
        for node in unet.graph.node
        if node.op_type == "Concat" and attributes_of(node)["axis"] == 1 and len(dims_of(types[node.output[0]])) == 4
    ]
    deep = skip_connections[-1]
    unet.graph.node.append(helper.make_node("Cast", [deep], [_FEATURES], _FEATURES, to=onnx.TensorProto.FLOAT))
    batch_size, _, height, width = dims_of(types["sample"])
    dims = batch_size, dims_of(types[deep])[1], height, width
    unet.graph.output.append(helper.make_tensor_value_info(_FEATURES, onnx.TensorProto.FLOAT, dims))


def cut_cached_transformer(transformer: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the cached transformer, which takes the features as an input, and so needs no deep block."""
    cached = deepcopy(transformer)
    cached.graph.input.append(cached.graph.output.pop())
    # The trace knows how its tokens follow from the image's size, but an input's axis needs a plain name.
    cached.graph.input[-1].type.tensor_type.shape.dim[1].dim_param = "patches"
    replace_nodes(cached, [node for node in cached.graph.node if _FEATURES not in node.output])
    return cached


def cut_cached_unet(unet: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the cached UNet, which takes the features as an input. `unet` must already output them."""
    cached = deepcopy(unet)
    graph = cached.graph
    (deep,) = next(node.input for node in graph.node if _FEATURES in node.output)
    graph.input.append(graph.output.pop())
    taken = helper.make_node("Cast", [_FEATURES], [deep], _FEATURES, to=value_types(unet)[deep].elem_type)
    replace_nodes(cached, [taken, *(node for node in graph.node if not {deep, _FEATURES}.intersection(node.output))])
    return cached
