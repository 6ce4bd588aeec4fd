"""3x3 convolutions by Winograd's method, F(4x4, 3x3), in operators that ONNX Runtime has.

A tile of 4x4 outputs takes 36 products in place of 144. Its 6x6 inputs and the 3x3 weights are each mapped to 36
values, 36 matrix products mix the channels, and a third map gives the outputs. Mapped weights would take four times
the memory, so each call maps them anew.
"""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from .editing import NodeBuilder, attributes_of, dims_of, replace_nodes, value_types

_MICROSOFT = "com.microsoft"
_TILE, _WINDOW = 4, 6
# Where the polynomials are evaluated, besides at infinity. These round least in fp32.
_POINTS = np.array([0, 1, -1, 0.5, -2])
# With fewer channels, the maps cost more than the products save.
_LEAST_CHANNELS = 128
# Mapping more weights than this takes longer than a plain convolution of a few tiles, so those get a plain one.
_MANY_WEIGHTS = 512 * 512
_FEW_TILES = 16
# The tiles go through in chunks that stay in the CPU's cache.
_TILES_A_CHUNK = 256


class _Tiling(NamedTuple):
    """The names of values that depend only on an input's shape."""

    pads: str
    # [36, 1]: how far each pixel of a window lies from its first, in the padded input.
    offsets: str
    # [chunks, tiles in a chunk]: each window's first pixel.
    origins: str
    # [rows, height, width]: where each output pixel lies among the chunks' results.
    places: str
    has_few_tiles: str


def has_wide_convolutions(model: onnx.ModelProto) -> bool:
    shapes = _weight_shapes(model)
    return any(_suits(node, shapes) for node in model.graph.node)


def use_winograd(model: onnx.ModelProto) -> None:
    shapes, types = _weight_shapes(model), value_types(model)
    tilings: dict[object, _Tiling] = {}
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        if not _suits(node, shapes):
            nodes.append(node)
            continue
        new, pixels = NodeBuilder(f"{node.output[0]}/winograd"), node.input[0]
        dims = dims_of(types[pixels]) if pixels in types else ()
        size = (dims[0], *dims[2:]) if dims and all(dims) else pixels
        if size not in tilings:
            tilings[size] = _tile(new, pixels)
        _convolve(new, node, shapes[node.input[1]], tilings[size])
        nodes += new.ending_in(node.output[0])
    replace_nodes(model, nodes)
    if all(opset.domain != _MICROSOFT for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_MICROSOFT, 1))


def _weight_shapes(model: onnx.ModelProto) -> dict[str, list[int]]:
    return {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}


def _suits(node: onnx.NodeProto, shapes: dict[str, list[int]]) -> bool:
    if node.op_type != "Conv" or node.input[1] not in shapes:
        return False
    shape, plain = shapes[node.input[1]], {"strides": [1, 1], "dilations": [1, 1], "group": 1}
    attributes = plain | attributes_of(node)
    is_plain = attributes.get("pads") == [1] * 4 and all(attributes[key] == value for key, value in plain.items())
    return is_plain and shape[2:] == [3, 3] and min(shape[:2]) >= _LEAST_CHANNELS


def _maps() -> list[np.ndarray]:
    """For the inputs, the weights and the outputs, each over a flattened square. By Toom and Cook's construction."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    along_a_side = np.linalg.inv(evaluation(_WINDOW)).T, evaluation(3), evaluation(_TILE).T
    return [np.kron(each, each).astype(np.float32) for each in along_a_side]


def _tile(nodes: NodeBuilder, pixels: str) -> _Tiling:
    add = nodes.add

    def rounded_up(count: str, divisor: str | int) -> str:
        return add("Div", add("Add", count, add("Sub", divisor, 1)), divisor)

    def counting(count: str, axes: list[int]) -> str:
        numbers = add("Range", 0, count, 1)
        return add("Unsqueeze", numbers, axes) if axes else numbers

    def index(major: str, count: str | int, minor: str) -> str:
        return add("Add", add("Mul", major, count), minor)

    batch_size, height, width = (add("Gather", add("Shape", pixels), axis) for axis in (0, 2, 3))
    down, across = rounded_up(height, _TILE), rounded_up(width, _TILE)
    tiles = add("Mul", batch_size, add("Mul", down, across))
    chunks = rounded_up(tiles, _TILES_A_CHUNK)
    a_chunk = rounded_up(tiles, chunks)
    padded_height, padded_width = (add("Add", add("Mul", count, _TILE), 2) for count in (down, across))
    below, right = (
        add("Unsqueeze", add("Sub", add("Sub", padded, side), 1), [0])
        for padded, side in ((padded_height, height), (padded_width, width))
    )

    # The last chunk is filled up with the last tile.
    tile = add("Min", index(counting(chunks, [1]), a_chunk, counting(a_chunk, [])), add("Sub", tiles, 1))
    line = add("Div", tile, across)
    top = index(add("Div", line, down), padded_height, add("Mul", add("Mod", line, down), _TILE))
    origins = index(top, padded_width, add("Mul", add("Mod", tile, across), _TILE))
    within_y, within_x = np.divmod(np.arange(_WINDOW**2)[:, None], _WINDOW)

    y, x = counting(height, [1]), counting(width, [])
    tile = index(index(counting(batch_size, [1, 2]), down, add("Div", y, _TILE)), across, add("Div", x, _TILE))
    within = index(add("Mod", y, _TILE), _TILE, add("Mod", x, _TILE))
    return _Tiling(
        pads=add("Concat", [0, 1, 1, 0, 0], below, right, [0], axis=0),
        offsets=add("Add", add("Mul", within_y, padded_width), within_x),
        origins=origins,
        places=index(index(add("Div", tile, a_chunk), _TILE**2, within), a_chunk, add("Mod", tile, a_chunk)),
        has_few_tiles=add("Less", tiles, _FEW_TILES),
    )


def _convolve(nodes: NodeBuilder, conv: onnx.NodeProto, shape: list[int], tiling: _Tiling) -> None:
    pixels, weights, *bias = conv.input
    # Always 1. But weights that depend on the input are not mapped or repacked ahead of time, and kept.
    one = nodes.add("Min", nodes.add("Size", pixels), 1)
    weights = nodes.add("Reshape", weights, nodes.add("Mul", shape, one))
    if shape[0] * shape[1] <= _MANY_WEIGHTS:
        _convolve_tiles(nodes, pixels, weights, bias, shape, tiling)
        return
    plain, tiled = NodeBuilder(f"{conv.output[0]}/plain"), NodeBuilder(f"{conv.output[0]}/tiled")
    plain.add("Conv", pixels, weights, *bias, pads=[1] * 4)
    _convolve_tiles(tiled, pixels, weights, bias, shape, tiling)
    nodes.add("If", tiling.has_few_tiles, then_branch=plain.as_subgraph(), else_branch=tiled.as_subgraph())


def _convolve_tiles(
    nodes: NodeBuilder, pixels: str, weights: str, bias: list[str], shape: list[int], tiling: _Tiling
) -> None:
    add, (outputs, inputs), values = nodes.add, shape[:2], _WINDOW**2
    input_map, weight_map, output_map = _maps()
    # A pixel's channels lie together, so that gathering copies whole runs.
    pixels = add("Reshape", add("Pad", add("Transpose", pixels, perm=[0, 2, 3, 1]), tiling.pads), [-1, inputs])
    weights = add("Gemm", weight_map, add("Reshape", weights, [-1, 9]), transB=1)
    weights = add("Reshape", weights, [values, outputs, inputs])

    chunk, origins = NodeBuilder(f"{weights}/chunk"), f"{weights}/origins"
    windows = chunk.add("Gather", pixels, chunk.add("Add", tiling.offsets, origins))
    mapped = chunk.add("MatMul", input_map, chunk.add("Reshape", windows, [values, -1]))
    mapped = chunk.add("Reshape", mapped, [values, -1, inputs])
    mixed = chunk.add("FusedMatMul", mapped, weights, transB=1, domain=_MICROSOFT)
    tiles = chunk.add("MatMul", output_map, chunk.add("Reshape", mixed, [values, -1]))
    tiles = chunk.add("Reshape", tiles, [-1, outputs])
    if bias:
        chunk.add("Add", tiles, *bias)
    body = chunk.as_subgraph([helper.make_tensor_value_info(origins, onnx.TensorProto.INT64, [None])])

    tiles = add("Reshape", add("Scan", tiling.origins, body=body, num_scan_inputs=1), [-1, outputs])
    add("Transpose", add("Gather", tiles, tiling.places), perm=[0, 3, 1, 2])
