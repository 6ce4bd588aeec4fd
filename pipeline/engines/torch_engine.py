"""Runs one graph in PyTorch, as diffusers and transformers have it: with fused attention, and channels last."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ..models.modules import GraphModule
from ..models.transformer import is_huge_component
from ..spec.manifest import Manifest
from . import OUTPUT, Tensors
from .device import Device
from .torch_weights import place_weights

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class TorchEngine:
    """An engine for one thread at a time. It is a `Binder` too, so that its work can be captured as a CUDA graph."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module.to(memory_format=torch.channels_last)

    @torch.inference_mode()
    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        results = self._module.compute(inputs, outputs)
        # A slice would keep the whole of its tensor in memory.
        return {name: results[name].contiguous() for name in outputs}

    def bind(self, inputs: Tensors, outputs: Tensors) -> Callable[[], None]:
        def enqueue() -> None:
            for name, result in self._module.compute(inputs, list(outputs)).items():
                outputs[name].copy_(result)

        return enqueue


class StoredModules:
    """Loads a pipeline's graphs from the weights in its repository. Graphs that share a component share its memory."""

    def __init__(self, manifest: Manifest, repository: Path, device: Device) -> None:
        self._manifest, self._repository, self._device = manifest, repository, device
        self._loaded: dict[tuple[str, torch.dtype], Any] = {}

    def load(self, graph: str) -> GraphModule:
        architecture = self._manifest.architecture
        components = {name: self._component(name, graph) for name in architecture.components_of(graph)}
        return architecture.make_module(graph, components)

    def _dtype(self, graph: str) -> torch.dtype:
        """Returns the type that the graph computes in."""
        manifest = self._manifest
        if self._device.is_cpu:
            # A CPU is slow in 16 bits, unless it has bf16 and the pipeline was exported for that.
            is_for_bf16 = not manifest.profiles and manifest.graphs[graph].precision == "bf16"
            return torch.bfloat16 if is_for_bf16 else torch.float32
        # A UNet's int8 is for compiled graphs, so here it is the floats that it was made from.
        dtype = DTYPES.get(manifest.graphs[graph].precision, torch.float16)
        # The product with an 8-bit weight is scaled down only afterwards, and could overflow fp16 before that.
        return torch.bfloat16 if graph in manifest.quantized and dtype == torch.float16 else dtype

    def _component(self, name: str, graph: str) -> Any:
        manifest, device, dtype = self._manifest, self._device.torch_device, self._dtype(graph)
        if (name, dtype) in self._loaded:
            return self._loaded[name, dtype]
        if is_huge_component(manifest.architecture, name):
            stored_dtype = DTYPES[manifest.weights[name].precision]
            model = load_stored_component(manifest, self._repository, name, stored_dtype).requires_grad_(False)
            is_offloaded = graph in manifest.offloaded and not self._device.is_cpu
            place_weights(model, device, dtype, graph in manifest.quantized, is_offloaded)
        else:
            model = load_stored_component(manifest, self._repository, name, dtype).to(device).requires_grad_(False)
        self._loaded[name, dtype] = model
        return model


def load_stored_component(manifest: Manifest, repository: Path, name: str, dtype: torch.dtype) -> Any:
    """Loads one component's weights from the repository, on the host."""
    folder = manifest.weights_folder(repository, name)
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    model_class = manifest.architecture.component_class(name, config)
    if name != "transformer":
        return model_class.from_pretrained(folder, torch_dtype=dtype, use_safetensors=True, local_files_only=True)
    # diffusers' loader would first compute SD 3.5's table of positions, which takes gigabytes, and then replace it.
    with torch.device("meta"):
        model = model_class.from_config(config)
    tensors: Tensors = {}
    for file in manifest.weights[name].files:
        if file.endswith(".safetensors"):
            tensors |= safetensors.torch.load_file(folder / file)
    model.load_state_dict({key: tensor.to(dtype) for key, tensor in tensors.items()}, assign=True)
    return model.eval()
