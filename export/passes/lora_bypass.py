"""Lets ONNX Runtime skip each layer's LoRA work in a call that has no LoRA, by putting that work inside an `If`."""

import math
from collections import defaultdict
from copy import deepcopy

import onnx

from ...pipeline.loras.layout import UNUSED_RANK
from .editing import NodeBuilder, inputs_of, replace_nodes

# ONNX Runtime keeps a packed copy of a weight for each node that uses it, so only one this small may have two.
_MOST_REPEATED_WEIGHTS = 640 * 640


def bypass_unused_loras(model: onnx.ModelProto, input_names: list[str]) -> None:
    """Rewrites, in place, a graph that `add_lora_inputs` has been through."""
    graph, rewritten = _Graph(model), NodeBuilder("has_lora")
    is_used = {
        name: rewritten.add("Greater", rewritten.add("Shape", name, start=1, end=2), UNUSED_RANK)
        for name in input_names
    }
    for node in graph.nodes:
        if node.doc_string in is_used:
            rewritten += _bypassed(node, graph, is_used[node.doc_string])
        else:
            rewritten.append(node)
    replace_nodes(model, rewritten)


class _Graph:
    """A graph's nodes, and which of them make and use each value."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.nodes = list(model.graph.node)
        self._weight_counts = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
        self._producers = {name: index for index, node in enumerate(self.nodes) for name in node.output}
        self._consumers = defaultdict(set)
        for index, node in enumerate(self.nodes):
            for name in inputs_of(node):
                self._consumers[name].add(index)

    def only_for(self, value: str) -> list[onnx.NodeProto]:
        """Returns the node that makes the value, after all those that nothing else needs."""
        found: set[int] = set()
        candidates = {self._producers[value]}
        while candidates:
            # The latest first, so that a node's consumers have all been decided.
            index = max(candidates)
            candidates.remove(index)
            if not found or all(self._consumers[name] <= found for name in self.nodes[index].output):
                found.add(index)
                candidates.update(self._producers[name] for name in self.nodes[index].input if name in self._producers)
        return [self.nodes[index] for index in sorted(found)]

    def repeatable_producer(self, value: str) -> list[onnx.NodeProto]:
        """Returns the node that makes the value if both branches may have a copy of it, and otherwise none."""
        node = self.nodes[self._producers[value]]
        weights = max((self._weight_counts.get(name, 0) for name in node.input), default=0)
        # An int8 layer is fast only beside its Q/DQ nodes.
        is_int8 = any(
            self.nodes[self._producers[name]].op_type == "DequantizeLinear"
            for name in self._producers.keys() & node.input
        )
        if node.op_type == "If" or weights > _MOST_REPEATED_WEIGHTS or is_int8:
            return []
        return [node]


def _bypassed(lora_sum: onnx.NodeProto, graph: _Graph, is_used: str) -> NodeBuilder:
    """Returns the `If` that replaces the sum of a layer's own output and its LoRA's.

    A branch must write its output afresh, and copying every layer's would cost 3% of a step. So where they can, the
    branches run the layer's last node themselves.
    """
    (own, added), output = lora_sum.input, lora_sum.output[0]
    last = graph.repeatable_producer(own)
    used = _renamed([*last, *graph.only_for(added), lora_sum], f"{output}/used")
    unused = _renamed(last, f"{output}/unused")
    if not last:
        unused.add("Identity", own)
    nodes = NodeBuilder(f"{output}/bypass")
    nodes.add("If", is_used, then_branch=used.as_subgraph(), else_branch=unused.as_subgraph())
    return nodes.ending_in(output)


def _renamed(nodes: list[onnx.NodeProto], prefix: str) -> NodeBuilder:
    """Returns copies of the nodes, whose outputs have new names."""
    names, copies = {name: f"{prefix}/{name}" for node in nodes for name in node.output}, NodeBuilder(prefix)
    for node in map(deepcopy, nodes):
        for values in (node.input, node.output):
            values[:] = [names.get(name, name) for name in values]
        copies.append(node)
    return copies
