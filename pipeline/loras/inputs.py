"""Puts each request's LoRAs into the calls that it is part of.

A job's calls carry only an id for its LoRAs, on the host, so they can be batched and cached as any other input is.
`WithLoras` swaps the ids for the factors, just before the graph runs.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ...client.loras import parse_loras
from ..engines import OUTPUT, Engine, Tensors
from ..engines.device import Device
from ..spec.manifest import Manifest
from .buffers import CpuBuffers, GpuBuffers, view_of
from .cache import LoraCache
from .files import LoraFolder, StoredLora
from .layout import LoraLayout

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
        self.dtype: torch.dtype = getattr(torch, self.layout.dtype)
        self._manifest, self._folder, self._device = manifest, folder, device
        self._cpu_buffers = CpuBuffers()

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
            graph: WithLoras(engine, names, self, self._buffers_for(graph))
            for graph, engine in engines.items()
            if (names := self._manifest.architecture.lora_inputs(graph))
        }

    def _buffers_for(self, graph: str) -> CpuBuffers | GpuBuffers:
        if self._device.is_cpu:
            return self._cpu_buffers
        return GpuBuffers(graph, self._manifest, self._device, self.dtype)

    def _stack_for(self, graph: str, loras: list[tuple[StoredLora, float]]) -> LoraStack:
        inputs = self._manifest.architecture.lora_inputs(graph)
        stack = LoraStack(
            [(lora, scale) for lora, scale in loras if lora.ranks(self.layout).keys() & inputs], self.layout
        )
        return self.stacks.setdefault(stack.id, stack)


class WithLoras:
    """An engine that fills in another's LoRA inputs."""

    def __init__(
        self, engine: Engine, names: list[str], loras: PipelineLoras, buffers: CpuBuffers | GpuBuffers
    ) -> None:
        self._engine, self._names, self._loras, self._buffers = engine, names, loras, buffers

    @torch.inference_mode()
    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        inputs = dict(inputs)
        stacks = [self._loras.stacks[stack_id] for stack_id in inputs.pop(LORA_IDS).tolist()]
        with self._buffers.borrow() as buffers:
            return self._engine.run(inputs | {name: self._fill(buffers, name, stacks) for name in self._names}, outputs)

    def _fill(self, buffers: Tensors, name: str, stacks: list[LoraStack]) -> Tensor:
        layout = self._loras.layout
        rank = layout.call_rank(max(stack.ranks[name] for stack in stacks))
        filled, start = view_of(buffers, name, (len(stacks), rank, layout.widths[name]), self._loras.dtype), 0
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
