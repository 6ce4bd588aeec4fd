"""Puts each request's LoRAs into the calls that it is part of.

A job's calls carry only an id for its LoRAs, on the host, so they can be batched and cached as any other input is.
`WithLoras` swaps the ids for the factors, just before the graph runs.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..engines import OUTPUT, Engine, Tensors
from ..engines.device import Device
from ..spec.graph_inputs import buffer_lengths, largest_input_shapes
from ..spec.manifest import Manifest
from .cache import LoraCache
from .files import LoraFolder, StoredLora
from .layout import LoraLayout
from .selection import parse_loras

# For each entry of the batch, the id of its LoraStack.
LORA_IDS = "lora_ids"


class LoraStack:
    """The LoRAs that one request applies to one graph, each with its scale."""

    def __init__(self, loras: list[tuple[StoredLora, float]], layout: LoraLayout) -> None:
        self.loras = loras
        # By input, their ranks added up.
        self.ranks: Counter[str] = sum((Counter(lora.ranks(layout)) for lora, _ in loras), Counter())
        # It depends only on what they do, so the prompt cache can go by it.
        checksum = hashlib.sha256(str([(lora.digest, scale) for lora, scale in loras]).encode())
        self.id = int.from_bytes(checksum.digest()[:8], signed=True)

    def as_input(self, batch_size: int) -> Tensors:
        return {LORA_IDS: torch.full((batch_size,), self.id, device="cpu")}


class JobLoras(NamedTuple):
    """One job's LoRAs. Their ids are valid for as long as this is kept."""

    text_encoder: LoraStack
    denoiser: LoraStack


class PipelineLoras:
    """One pipeline's LoRAs on one device: their files, their cache, and the stacks that jobs are using."""

    def __init__(self, manifest: Manifest, folder: LoraFolder, device: Device) -> None:
        assert manifest.architecture.loras
        self.layout, max_batch = manifest.architecture.loras, manifest.limits.max_batch
        host_bytes, device_bytes = self.layout.host_cache_bytes(max_batch), self.layout.device_cache_bytes(max_batch)
        self.cache = LoraCache(self.layout, device, host_bytes, device_bytes)
        self.stacks: WeakValueDictionary[int, LoraStack] = WeakValueDictionary()
        self._manifest, self._folder, self._device = manifest, folder, device

    def open(self, loras: str) -> JobLoras:
        """Opens the LoRAs that a job names, and reads them into the host's cache. Any thread may call this."""
        selection = parse_loras(loras)
        opened = self._folder.open_selected(selection, self.layout)
        used = [(lora, scale) for lora, scale in zip(opened, selection.values(), strict=True) if scale]
        for lora, _ in used:
            self.cache.on_host(lora)
        denoiser = self._manifest.architecture.denoisers[0]
        return JobLoras(self._stack_for("text_encoder", used), self._stack_for(denoiser, used))

    def wrap(self, engines: dict[str, Engine]) -> dict[str, Engine]:
        """Returns engines that take LORA_IDS in place of the graphs' LoRA inputs."""
        return engines | {
            graph: WithLoras(graph, engine, self, self._manifest, self._device)
            for graph, engine in engines.items()
            if self._manifest.architecture.lora_inputs(graph)
        }

    def _stack_for(self, graph: str, loras: list[tuple[StoredLora, float]]) -> LoraStack:
        inputs = self._manifest.architecture.lora_inputs(graph)
        stack = LoraStack(
            [(lora, scale) for lora, scale in loras if lora.ranks(self.layout).keys() & inputs], self.layout
        )
        return self.stacks.setdefault(stack.id, stack)


class WithLoras:
    """An engine that fills in another's LoRA inputs."""

    def __init__(self, graph: str, engine: Engine, loras: PipelineLoras, manifest: Manifest, device: Device) -> None:
        self._engine, self._loras, self._device = engine, loras, device
        self._names = manifest.architecture.lora_inputs(graph)
        self._dtype = getattr(torch, loras.layout.dtype)
        # On a GPU these are the very buffers that the engine reads, so the factors are copied only once.
        self._buffers: Tensors = {}
        if not device.is_cpu:
            lengths = buffer_lengths(largest_input_shapes, graph, manifest.profiles[graph], manifest.architecture)
            self._buffers = {name: device.shared_buffer(name, lengths[name], self._dtype) for name in self._names}

    @torch.inference_mode()
    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        inputs = dict(inputs)
        stacks = [self._loras.stacks[stack_id] for stack_id in inputs.pop(LORA_IDS).tolist()]
        # Other pipelines fill the same buffers, so none may come between this filling and this call.
        with self._device.exclusively() if self._buffers else nullcontext():
            return self._engine.run(inputs | {name: self._fill(name, stacks) for name in self._names}, outputs)

    def _fill(self, name: str, stacks: list[LoraStack]) -> Tensor:
        layout = self._loras.layout
        rank = layout.call_rank(max(stack.ranks[name] for stack in stacks))
        filled, start = self._empty(name, (len(stacks), rank, layout.widths[name])), 0
        # An image's CFG batch is several entries with the same stack.
        for stack, entries in groupby(stacks):
            count = len(list(entries))
            self._write(name, stack, filled[start : start + count])
            start += count
        return filled

    def _write(self, name: str, stack: LoraStack, entries: Tensor) -> None:
        first_up, rank = self._loras.layout.first_up[name], 0
        for lora, scale in stack.loras:
            if (factors := self._loras.cache.on_device(lora).get(name)) is not None:
                own = entries[:, rank : rank + len(factors)].copy_(factors)
                if scale != 1:
                    own[:, :, first_up:] *= scale
                rank += len(factors)
        entries[:, rank:].zero_()

    def _empty(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name in self._buffers:
            return self._buffers[name][: math.prod(shape)].view(shape)
        return torch.empty(shape, dtype=self._dtype)
