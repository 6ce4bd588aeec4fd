"""The engine for stock Triton, where each graph is a model on one of Triton's own backends."""

from collections.abc import Sequence

from ...pipeline.engines import OUTPUT, Tensors
from ...pipeline.engines.device import Device
from .bls import call_model


class BlsEngine:
    """Runs a graph by calling its model. Tensors go through the host, and each call waits. It is thread-safe."""

    def __init__(self, model: str, device: Device) -> None:
        self._model, self._device = model, device

    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        arrays = {name: tensor.cpu().numpy() for name, tensor in inputs.items()}
        return {name: self._device.upload(array) for name, array in call_model(self._model, arrays, outputs).items()}
