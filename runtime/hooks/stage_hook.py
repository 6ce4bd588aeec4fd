"""What `prepare` and `finish` each need to run their hook."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...pipeline.spec.manifest import HOOKS_FILE, Manifest, model_name
from ..state.hook_queue import HookQueue
from ..state.shared_state import SharedState
from .pool import HookPool


class StageHook(NamedTuple):
    """One hook's processes, and the queue of the requests for them."""

    pool: HookPool
    queue: HookQueue


def open_queue(hook: str, manifest: Manifest, state: SharedState, reload_id: str) -> HookQueue | None:
    """Returns None if the pipeline doesn't have that hook."""
    if not manifest.hooks or not manifest.has_hook(hook):
        return None
    return HookQueue(state, hook, manifest.hooks.processes, manifest.name, reload_id)


def open_hook(
    hook: str, manifest: Manifest, state: SharedState, reload_id: str, models: Path, log: Callable[[str], None]
) -> StageHook | None:
    """Starts the hook's first process, if the pipeline has that hook. `models` is the folder of Triton's models."""
    queue = open_queue(hook, manifest, state, reload_id)
    if not manifest.hooks or not queue:
        return None
    path = models / model_name(manifest.name, "prepare", reload_id) / HOOKS_FILE
    return StageHook(HookPool(hook, path, manifest.hooks, lambda text: log(f"{manifest.name}: {text}")), queue)
