"""What the passes share: reading and writing a graph, adding nodes, and dropping those that nothing needs."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import set_external_data, uses_external_data

# ONNX Runtime maps a weight into memory, and its kernels load 64 bytes at a time.
_ALIGNMENT = 4096
_SMALL_TENSOR_BYTES = 1024


class NodeBuilder(list[onnx.NodeProto]):
    """A list of new ONNX nodes, which names each one after `prefix`."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._names = (f"{prefix}/{number}" for number in itertools.count())

    def add(self, operator: str, /, *inputs: Any, **attributes: Any) -> str:
        """Appends a node, and returns its output's name. An input is a name, or an array that becomes a constant."""
        names = [self._name_of(each) for each in inputs]
        name = next(self._names)
        self.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def _name_of(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def ending_in(self, name: str) -> "NodeBuilder":
        """Renames the last node's output, so that these nodes can replace the one that made `name`."""
        self[-1].output[0] = name
        return self

    def as_subgraph(self, inputs: Iterable[onnx.ValueInfoProto] = ()) -> onnx.GraphProto:
        """Returns the nodes as the body of an `If` or a `Scan`. Its output is the last node's."""
        output = helper.make_tensor_value_info(self[-1].output[0], onnx.TensorProto.FLOAT, None)
        return helper.make_graph(self, output.name, list(inputs), [output])


def read_graph(path: Path) -> onnx.ModelProto:
    """Reads an ONNX file, and leaves its external weights on disk."""
    return onnx.load(path, format="protobuf", load_external_data=False)


def write_graph(model: onnx.ModelProto, path: Path) -> None:
    """Writes the graph alone. It must go in the folder of the weights that it was read with."""
    path.write_bytes(model.SerializeToString())


def write_graph_and_weights(model: onnx.ModelProto, path: Path, weights: Iterable[onnx.TensorProto]) -> None:
    """Writes the graph and a new file of weights, one weight at a time, so that they are never all in memory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    written = []
    with path.with_name(f"{path.name}.data").open("wb") as file:
        for tensor in weights:
            data = tensor.raw_data
            if len(data) > _SMALL_TENSOR_BYTES:
                aligned_offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
                set_external_data(tensor, Path(file.name).name, aligned_offset, len(data))
                file.write(data)
                tensor.ClearField("raw_data")
            # A copy, since protobuf keeps a cleared field's memory for as long as its message lives.
            written.append(onnx.TensorProto.FromString(tensor.SerializeToString()))
    del model.graph.initializer[:]
    model.graph.initializer.extend(written)
    write_graph(model, path)


def write_copy(model: onnx.ModelProto, folder: Path, path: Path) -> None:
    """Writes the graph to `path` with its own copy of the weights, which are now in `folder`."""
    weights = (numpy_helper.from_array(read_weight(each, folder), each.name) for each in model.graph.initializer)
    write_graph_and_weights(model, path, weights)


def read_weight(tensor: onnx.TensorProto, folder: Path) -> np.ndarray:
    if uses_external_data(tensor):
        tensor = onnx.TensorProto.FromString(tensor.SerializeToString())
    return numpy_helper.to_array(tensor, str(folder))


def value_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto.Tensor]:
    """Returns the type and shape of each named value in the graph."""
    graph = model.graph
    return {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}


def dims_of(tensor: onnx.TypeProto.Tensor) -> tuple[int | str, ...]:
    """Returns a tensor's dimensions: a number where one is fixed, and a name where it varies."""
    return tuple(dim.dim_param or dim.dim_value for dim in tensor.shape.dim)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def needed_for(outputs: Iterable[str], nodes: Iterable[onnx.NodeProto]) -> tuple[list[onnx.NodeProto], set[str]]:
    """Returns the nodes that these outputs depend on, and every name that those nodes use."""
    names, kept = set(outputs), []
    for node in reversed(list(nodes)):
        if names.intersection(node.output):
            kept.append(node)
            names.update(inputs_of(node), node.output)
    return kept[::-1], names


def replace_nodes(model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """Gives the graph these nodes, and drops the nodes and weights that no output needs."""
    graph = model.graph
    kept, names = needed_for((output.name for output in graph.output), nodes)
    for field, wanted in (
        (graph.node, kept),
        (graph.initializer, [tensor for tensor in graph.initializer if tensor.name in names]),
        (graph.value_info, [value for value in graph.value_info if value.name in names]),
    ):
        del field[:]
        field.extend(wanted)


def inputs_of(node: onnx.NodeProto) -> Iterator[str]:
    """Yields the node's inputs, and those of the nodes in its subgraphs."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from inputs_of(inner)
