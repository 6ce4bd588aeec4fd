"""Lets work that needs graphs be written as a generator of calls.

The generator yields the call that it needs next, and is sent the outputs. It doesn't know who makes the call, or when,
or in what batch. So a test can run it straight through, and a worker can batch it with others.
"""

from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..client.errors import ServerError
from .engines import OUTPUT, Engine, Tensors
from .engines.device import Device


class GraphCall(NamedTuple):
    """A request to run one graph on these inputs."""

    graph: str
    inputs: Tensors
    outputs: Sequence[str] = OUTPUT

    @property
    def batch_size(self) -> int:
        return next(iter(self.inputs.values())).shape[0]


# It yields calls, is sent their outputs, and returns a tensor on the device.
GraphCalls = Generator[GraphCall, Tensors, Tensor]


class CallSequence:
    """Takes a generator of calls one call at a time, and brings its result to the host."""

    def __init__(self, calls: GraphCalls, device: Device) -> None:
        self._calls, self._device = calls, device
        # The sum of each graph's outputs. A NaN anywhere shows in the sum, and it is read only at the end.
        self._sums: Tensors = {}
        self.next_call: GraphCall | None = next(calls)

    def advance(self, outputs: Tensors) -> None:
        """Gives the generator the outputs of `next_call`, and runs it up to its next call or its end."""
        assert self.next_call
        graph, total = self.next_call.graph, outputs["output"].sum()
        if graph in self._sums:
            total = total + self._sums[graph]
        self._sums[graph] = total
        try:
            self.next_call = self._calls.send(outputs)
        except StopIteration as end:
            self.next_call = None
            self._result = self._device.download(end.value)
            self._host_sums = self._device.download(torch.stack(list(self._sums.values())))

    def result(self) -> np.ndarray:
        """Returns the result. Call it only once the device has finished. NaN is an error, not a black image."""
        for graph, is_finite in zip(self._sums, np.isfinite(self._host_sums.numpy()), strict=True):
            if not is_finite:
                raise ServerError(
                    f"the {graph}'s numbers overflowed; try another scheduler or a lower guidance_scale, "
                    "or if the pipeline is fp16, export it with --precision fp32"
                )
        return self._result.numpy()


def run_batch(engine: Engine, calls: Sequence[GraphCall]) -> list[Tensors]:
    """Runs several calls to one graph as one, and splits the outputs among them."""
    if len(calls) == 1:
        return [engine.run(calls[0].inputs, calls[0].outputs)]
    inputs = {name: _join([call.inputs[name] for call in calls]) for name in calls[0].inputs}
    outputs = engine.run(inputs, max((call.outputs for call in calls), key=len))
    batch_sizes = [call.batch_size for call in calls]
    pieces = [output.split_with_sizes(batch_sizes) for output in outputs.values()]
    return [dict(zip(outputs, own, strict=True)) for own in zip(*pieces, strict=True)]


def _join(tensors: list[Tensor]) -> Tensor:
    """Concatenates along the batch. Only a transformer's `text` may differ in length too, and is padded with zeros."""
    if all(tensor.shape[1:] == tensors[0].shape[1:] for tensor in tensors):
        return torch.cat(tensors)
    return pad_sequence([entry for tensor in tensors for entry in tensor], batch_first=True)


@torch.inference_mode()
def run_alone(calls: GraphCalls, engines: Mapping[str, Engine], device: Device) -> np.ndarray:
    """Runs a generator of calls to its end, with no batching, and returns its result."""
    sequence = CallSequence(calls, device)
    while call := sequence.next_call:
        sequence.advance(engines[call.graph].run(call.inputs, call.outputs))
    device.synchronize()
    return sequence.result()
