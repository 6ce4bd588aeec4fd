"""Writes the UNet's convolutions and linear layers in int8, as the Q/DQ pairs that TensorRT and OpenVINO fuse.

Everything is symmetric, as TensorRT demands: one scale for a layer's input, and one for each output channel of its
weights. A few loud input channels would leave the rest no precision, so the input's channels are first evened out and
the weights take up the difference (SmoothQuant: Xiao and others, ICML 2023).
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...pipeline.spec.graph_inputs import Arrays
from .editing import NodeBuilder, dims_of, read_weight, replace_nodes, value_types, write_graph_and_weights

# How much of the channels' unevenness moves to the weights.
_SMOOTHING = 0.5
# Images that the calibration never saw go a little further than those that it did.
_HEADROOM = 1.1
# A layer with fewer input or output channels is a first or last one. Those are cheap, and the most sensitive.
_LEAST_CHANNELS = 16
# The rank of an input that holds the image: a feature map, or a sequence of tokens.
_IMAGE_RANKS = {"Conv": 4, "MatMul": 3}


def with_peak_outputs(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy that also outputs the largest magnitude in each channel of each input that will be quantised."""
    instrumented, nodes = deepcopy(model), NodeBuilder("peaks")
    layers = _layers_by_input(model)
    for node in model.graph.node:
        nodes.append(node)
        for name in layers.keys() & set(node.output):
            axes = [0, 2, 3] if layers[name][0].op_type == "Conv" else [0, 1]
            sizes = nodes.add("Abs", nodes.add("Cast", name, to=onnx.TensorProto.FLOAT))
            nodes.add("ReduceMax", sizes, axes, keepdims=0)
            nodes.ending_in(f"{name}/peaks")
            instrumented.graph.output.append(
                helper.make_tensor_value_info(f"{name}/peaks", onnx.TensorProto.FLOAT, None)
            )
    replace_nodes(instrumented, nodes)
    return instrumented


def write_quantized(model: onnx.ModelProto, folder: Path, peaks: Arrays, path: Path) -> None:
    """Writes the int8 form of `model` to `path`.

    `model` has its weights in `folder`, and `peaks` are the largest values that `with_peak_outputs` gave.
    """
    stored = {tensor.name: tensor for tensor in model.graph.initializer}

    def weights() -> Iterator[onnx.TensorProto]:
        before: dict[str, NodeBuilder] = {}
        for name, layers in _layers_by_input(model).items():
            arrays = [read_weight(stored.pop(layer.input[1]), folder) for layer in layers]
            before[layers[0].output[0]] = nodes = NodeBuilder(f"{name}/int8")
            yield from _quantize(nodes, layers, arrays, peaks[f"{name}/peaks"])
        for name, tensor in stored.items():
            yield numpy_helper.from_array(read_weight(tensor, folder), name)
        ordered: list[onnx.NodeProto] = []
        for node in model.graph.node:
            ordered += [*before.get(node.output[0], ()), node]
        replace_nodes(model, ordered)

    write_graph_and_weights(model, path, weights())


def _layers_by_input(model: onnx.ModelProto) -> dict[str, list[onnx.NodeProto]]:
    """Returns the layers to quantise, grouped by the name of their input.

    They are those that work on the image. The ones for the timestep and the text cost next to nothing.
    """
    shapes, types = {tensor.name: tensor.dims for tensor in model.graph.initializer}, value_types(model)
    users = Counter(name for node in model.graph.node for name in node.input)
    from_image, layers = {"sample"}, defaultdict(list)
    for node in model.graph.node:
        if node.op_type == "Shape" or not from_image.intersection(node.input):
            continue
        from_image.update(node.output)
        if node.op_type in ("Conv", "MatMul") and node.input[1] in shapes and users[node.input[1]] == 1:
            rank = len(dims_of(types[node.input[0]]))
            if min(shapes[node.input[1]][:2]) >= _LEAST_CHANNELS and rank == _IMAGE_RANKS[node.op_type]:
                layers[node.input[0]].append(node)
    return layers


def _quantize(
    nodes: NodeBuilder, layers: list[onnx.NodeProto], weights: list[np.ndarray], peaks: np.ndarray
) -> Iterator[onnx.TensorProto]:
    """Quantises the layers that share one input. It adds their Q/DQ nodes to `nodes`, and yields their new weights."""
    dtype, is_conv = weights[0].dtype, layers[0].op_type == "Conv"
    input_axis, output_axis = (1, 0) if is_conv else (0, 1)

    def along(axis: int, values: np.ndarray) -> np.ndarray:
        return np.expand_dims(values, [other for other in range(weights[0].ndim) if other != axis])

    def peaks_along(axis: int, array: np.ndarray) -> np.ndarray:
        found = np.abs(array).max(tuple(other for other in range(array.ndim) if other != axis)).astype(np.float32)
        return _without_zeros(found)

    peaks = _without_zeros(peaks)
    smoothing = peaks**_SMOOTHING / np.max([peaks_along(input_axis, each) for each in weights], 0) ** (1 - _SMOOTHING)
    factors = (np.median(smoothing) / smoothing).astype(dtype)
    scale, zero = _nonzero_scales(_HEADROOM * (peaks * factors).max() / 127, dtype), np.int8(0)
    smoothed = nodes.add("Mul", layers[0].input[0], factors[:, None, None] if is_conv else factors)
    rounded = nodes.add("DequantizeLinear", nodes.add("QuantizeLinear", smoothed, scale, zero), scale, zero)
    for layer, array in zip(layers, weights, strict=True):
        array = array / along(input_axis, factors.astype(np.float32))
        scales, name = _nonzero_scales(peaks_along(output_axis, array) / 127, dtype), f"{layer.input[1]}/int8"
        yield numpy_helper.from_array(np.rint(array / along(output_axis, scales)).clip(-127, 127).astype(np.int8), name)
        zeros = np.zeros(len(scales), np.int8)
        layer.input[:2] = rounded, nodes.add("DequantizeLinear", name, scales, zeros, axis=output_axis)


def _without_zeros(peaks: np.ndarray) -> np.ndarray:
    """Raises the peaks of silent channels a little, since we divide by them."""
    return peaks.clip(min=max(1e-3 * peaks.max(), 1e-8))


def _nonzero_scales(scales: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Converts scales to `dtype` without letting any round to zero, which TensorRT refuses."""
    return np.asarray(np.maximum(scales, np.finfo(dtype).tiny), dtype)
