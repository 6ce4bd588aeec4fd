"""Computes 3x3 convolutions by Winograd's method, F(4x4, 3x3), in operators that ONNX Runtime has.

A tile of 4x4 outputs takes 36 products in place of 144. Its 6x6 inputs and the 3x3 weights are each transformed to 36
values, 36 matrix products mix the channels, and a third transform gives the outputs. Transformed weights would take
four times the memory, so each call transforms them anew.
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
# With fewer channels, the transforms cost more than the products save.
_LEAST_CHANNELS = 128
# Transforming more weights than this takes longer than a plain convolution of a few tiles, so those get a plain one.
_MANY_WEIGHTS = 512 * 512
_FEW_TILES = 16
# The tiles go through in chunks that stay in the CPU's cache.
_TILES_PER_CHUNK = 256


class _Tiling(NamedTuple):
    """The names of the ONNX values that say how an input is cut into tiles. They depend only on its shape."""

    pads: str
    # [36, 1]: how far each pixel of a window lies from its first, in the padded input.
    offsets: str
    # [chunks, tiles in a chunk]: each window's first pixel.
    origins: str
    # [batch, height, width]: where each output pixel lies among the chunks' results.
    places: str
    has_few_tiles: str


def has_wide_convolutions(model: onnx.ModelProto) -> bool:
    """Tells whether any convolution has enough channels to gain from Winograd's method."""
    shapes = _weight_shapes(model)
    return any(_gains_from_winograd(node, shapes) for node in model.graph.node)


def use_winograd(model: onnx.ModelProto) -> None:
    """Replaces every convolution that gains from it, in place."""
    shapes, types = _weight_shapes(model), value_types(model)
    tilings: dict[object, _Tiling] = {}
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        if not _gains_from_winograd(node, shapes):
            nodes.append(node)
            continue
        new, pixels = NodeBuilder(f"{node.output[0]}/winograd"), node.input[0]
        size = _size_key(pixels, types)
        if size not in tilings:
            tilings[size] = _tile(new, pixels)
        _convolve(new, node, shapes[node.input[1]], tilings[size])
        nodes += new.ending_in(node.output[0])
    replace_nodes(model, nodes)
    if all(opset.domain != _MICROSOFT for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_MICROSOFT, 1))


def _size_key(pixels: str, types: dict[str, onnx.TypeProto.Tensor]) -> object:
    """Returns a key that is equal for inputs that can share a tiling: their batch size and sides, if known."""
    if pixels in types:
        dims = dims_of(types[pixels])
        if dims and all(dims):
            return dims[0], *dims[2:]
    return pixels


def _weight_shapes(model: onnx.ModelProto) -> dict[str, list[int]]:
    return {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}


def _gains_from_winograd(node: onnx.NodeProto, shapes: dict[str, list[int]]) -> bool:
    """Tells whether the node is a plain, padded 3x3 convolution with enough channels."""
    if node.op_type != "Conv" or node.input[1] not in shapes:
        return False
    shape, plain = shapes[node.input[1]], {"strides": [1, 1], "dilations": [1, 1], "group": 1}
    attributes = plain | attributes_of(node)
    is_plain = attributes.get("pads") == [1] * 4 and all(attributes[key] == value for key, value in plain.items())
    return is_plain and shape[2:] == [3, 3] and min(shape[:2]) >= _LEAST_CHANNELS


def _transforms() -> list[np.ndarray]:
    """Returns the transforms of the inputs, the weights and the outputs, by Toom and Cook's construction.

    Each is a matrix that works on a flattened square.
    """

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    along_a_side = np.linalg.inv(evaluation(_WINDOW)).T, evaluation(3), evaluation(_TILE).T
    return [np.kron(each, each).astype(np.float32) for each in along_a_side]


def _tile(nodes: NodeBuilder, pixels: str) -> _Tiling:
    """Adds the nodes that compute the tiling of `pixels`."""
    add = nodes.add

    def ceil_div(count: str, divisor: str | int) -> str:
        return add("Div", add("Add", count, add("Sub", divisor, 1)), divisor)

    def arange(count: str, axes: list[int]) -> str:
        numbers = add("Range", 0, count, 1)
        return add("Unsqueeze", numbers, axes) if axes else numbers

    def index(major: str, count: str | int, minor: str) -> str:
        return add("Add", add("Mul", major, count), minor)

    batch_size, height, width = (add("Gather", add("Shape", pixels), axis) for axis in (0, 2, 3))
    down, across = ceil_div(height, _TILE), ceil_div(width, _TILE)
    tiles = add("Mul", batch_size, add("Mul", down, across))
    chunks = ceil_div(tiles, _TILES_PER_CHUNK)
    chunk_size = ceil_div(tiles, chunks)
    padded_height, padded_width = (add("Add", add("Mul", count, _TILE), 2) for count in (down, across))
    below = add("Unsqueeze", add("Sub", add("Sub", padded_height, height), 1), [0])
    right = add("Unsqueeze", add("Sub", add("Sub", padded_width, width), 1), [0])

    # The last chunk is filled up with the last tile.
    tile = add("Min", index(arange(chunks, [1]), chunk_size, arange(chunk_size, [])), add("Sub", tiles, 1))
    line = add("Div", tile, across)
    top = index(add("Div", line, down), padded_height, add("Mul", add("Mod", line, down), _TILE))
    origins = index(top, padded_width, add("Mul", add("Mod", tile, across), _TILE))
    within_y, within_x = np.divmod(np.arange(_WINDOW**2)[:, None], _WINDOW)

    y, x = arange(height, [1]), arange(width, [])
    tile = index(index(arange(batch_size, [1, 2]), down, add("Div", y, _TILE)), across, add("Div", x, _TILE))
    within = index(add("Mod", y, _TILE), _TILE, add("Mod", x, _TILE))
    return _Tiling(
        pads=add("Concat", [0, 1, 1, 0, 0], below, right, [0], axis=0),
        offsets=add("Add", add("Mul", within_y, padded_width), within_x),
        origins=origins,
        places=index(index(add("Div", tile, chunk_size), _TILE**2, within), chunk_size, add("Mod", tile, chunk_size)),
        has_few_tiles=add("Less", tiles, _FEW_TILES),
    )


def _convolve(nodes: NodeBuilder, conv: onnx.NodeProto, shape: list[int], tiling: _Tiling) -> None:
    """Adds the nodes that replace one convolution. A large one falls back to a plain `Conv` on a small input."""
    pixels, weights, *bias = conv.input
    # This is always 1, but it makes the weights depend on the input. Otherwise ONNX Runtime would transform or repack
    # them ahead of time, and keep the result.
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
    """Adds the nodes that gather the tiles, convolve them a chunk at a time, and put the results in place."""
    add, (outputs, inputs), values = nodes.add, shape[:2], _WINDOW**2
    input_transform, weight_transform, output_transform = _transforms()
    # A pixel's channels lie together, so that gathering copies whole runs.
    pixels = add("Reshape", add("Pad", add("Transpose", pixels, perm=[0, 2, 3, 1]), tiling.pads), [-1, inputs])
    weights = add("Gemm", weight_transform, add("Reshape", weights, [-1, 9]), transB=1)
    weights = add("Reshape", weights, [values, outputs, inputs])

    chunk, origins = NodeBuilder(f"{weights}/chunk"), f"{weights}/origins"
    windows = chunk.add("Gather", pixels, chunk.add("Add", tiling.offsets, origins))
    transformed = chunk.add("MatMul", input_transform, chunk.add("Reshape", windows, [values, -1]))
    transformed = chunk.add("Reshape", transformed, [values, -1, inputs])
    mixed = chunk.add("FusedMatMul", transformed, weights, transB=1, domain=_MICROSOFT)
    tiles = chunk.add("MatMul", output_transform, chunk.add("Reshape", mixed, [values, -1]))
    tiles = chunk.add("Reshape", tiles, [-1, outputs])
    if bias:
        chunk.add("Add", tiles, *bias)
    body = chunk.as_subgraph([helper.make_tensor_value_info(origins, onnx.TensorProto.INT64, [None])])

    tiles = add("Reshape", add("Scan", tiling.origins, body=body, num_scan_inputs=1), [-1, outputs])
    add("Transpose", add("Gather", tiles, tiling.places), perm=[0, 3, 1, 2])
