"""Runs one graph in PyTorch, as diffusers and transformers have it: with fused attention, and channels last."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..models.modules import GraphModule
from ..spec.manifest import Manifest
from . import OUTPUT, Tensors
from .device import Device

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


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
        architecture, precision = self._manifest.architecture, self._manifest.graphs[graph].precision
        # A CPU is slow in fp16. And int8 is for compiled graphs, so here it is the floats that it was made from.
        dtype = torch.float32 if self._device.is_cpu else _DTYPES.get(precision, torch.float16)
        components = {name: self._component(name, dtype) for name in architecture.components_of(graph)}
        return architecture.make_module(graph, components)

    def _component(self, name: str, dtype: torch.dtype) -> Any:
        if (name, dtype) not in self._loaded:
            model = load_stored_component(self._manifest, self._repository, name, dtype)
            self._loaded[name, dtype] = model.to(self._device.torch_device).requires_grad_(False)
        return self._loaded[name, dtype]


def load_stored_component(manifest: Manifest, repository: Path, name: str, dtype: torch.dtype) -> Any:
    """Loads one component's weights from the repository, on the host."""
    folder = manifest.weights_folder(repository, name)
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    return manifest.architecture.component_class(name, config).from_pretrained(
        folder, torch_dtype=dtype, use_safetensors=True, local_files_only=True
    )
