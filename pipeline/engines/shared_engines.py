"""The engines that one process holds on a device. Pipelines that have the same graph get the same engine."""

import ctypes
import gc
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from ...client.errors import ServerError
from ..spec.manifest import GRAPH_FOLDER, PLAN_FILE, Manifest, model_name
from ..spec.sharing import graph_key, torch_components
from . import OUTPUT, TORCH, Engine, Tensors
from .device import Device
from .opening import open_engines


class SharedEngine:
    """An engine that the threads of several pipelines may call."""

    def __init__(self, engine: Engine, device: Device, is_thread_safe: bool) -> None:
        self._engine, self._device, self._is_thread_safe = engine, device, is_thread_safe
        # The files that are known to hold its graph, by `_identity`.
        self.sound_files: set[tuple[int, ...]] = set()

    def run(self, inputs: Tensors, outputs: Sequence[str] = OUTPUT) -> Tensors:
        if self._is_thread_safe:
            return self._engine.run(inputs, outputs)
        with self._device.exclusively():
            return self._engine.run(inputs, outputs)


class SharedEngines:
    """An engine lives for as long as any pipeline refers to it. One thread at a time may call the methods."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._open: WeakValueDictionary[str, SharedEngine] = WeakValueDictionary()

    def open(self, manifest: Manifest, repository: Path, concurrent_calls: int = 1) -> dict[str, Engine]:
        """Returns an engine for each of the pipeline's graphs, and opens only those that no other pipeline has."""
        self.device.activate()
        keys = {graph: graph_key(manifest, graph) for graph in manifest.graphs}
        engines = {graph: engine for graph, key in keys.items() if (engine := self._open.get(key))}
        for graph, engine in engines.items():
            _check_files(_files_of(manifest, graph, repository), engine.sound_files)
        missing = [graph for graph in keys if graph not in engines]
        with self.device.loading():
            opened = open_engines(manifest, repository, self.device, concurrent_calls, graphs=missing)
        for graph, own in opened.items():
            # A GPU's engines share buffers, and PyTorch's share modules, which a call may put hooks on.
            is_thread_safe = self.device.is_cpu and manifest.graphs[graph].engine != TORCH
            engines[graph] = self._open[keys[graph]] = SharedEngine(own, self.device, is_thread_safe)
            engines[graph].sound_files.update(map(_identity, _files_of(manifest, graph, repository)))
        return {graph: engines[graph] for graph in keys}

    def free_unused(self) -> None:
        """Gives back the memory of the engines that no pipeline has any more."""
        with self.device.exclusively():
            # What is dropped must not be running.
            self.device.synchronize()
            # A model freezes its objects once it has loaded, which hides them from the collector.
            gc.unfreeze()
            gc.collect()
            gc.freeze()
            self.device.drop_unused_scratch()
        self.device.release_memory()
        with suppress(AttributeError):  # Only glibc has it.
            ctypes.CDLL(None).malloc_trim(0)


def _files_of(manifest: Manifest, graph: str, repository: Path) -> dict[Path, str]:
    """The graph's files, with the checksums that export recorded."""
    model_folder = repository / model_name(manifest.name, graph)
    folders: dict[Path, dict[str, Any]] = {model_folder / GRAPH_FOLDER: manifest.graphs[graph].files}
    for component in torch_components(manifest, graph):
        folders[manifest.weights_folder(repository, component)] = manifest.weights[component].files
    checksums = {folder / file: facts["sha256"] for folder, files in folders.items() for file, facts in files.items()}
    # With --allow-cpu, a plan need not be there.
    if graph in manifest.plans and (model_folder / PLAN_FILE).exists():
        checksums[model_folder / PLAN_FILE] = manifest.plans[graph].sha256
    return checksums


def _check_files(checksums: dict[Path, str], sound_files: set[tuple[int, ...]]) -> None:
    """Raises if a file is damaged. No engine will read it now, so that would otherwise show only at a restart."""
    for path, checksum in checksums.items():
        if _identity(path) in sound_files:
            continue
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != checksum:
                raise ServerError(f"{path} is damaged; copy or export it again")
        sound_files.add(_identity(path))


def _identity(path: Path) -> tuple[int, ...]:
    """It is the same for all hard links to a file, until that is written to."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_mtime_ns
