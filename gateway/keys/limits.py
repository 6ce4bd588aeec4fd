"""Holds a request to its key's pipelines, LoRAs and priority."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from ...client.errors import PipelineNotFoundError
from ...client.fields import DEFAULT_PRIORITY
from ...client.loras import select_loras
from ...client.transport import Tensors
from ..errors import ApiError
from ..store.keys import ApiKey

T = TypeVar("T")


def may_use(key: ApiKey, model: str) -> bool:
    """Takes a pipeline's name, or that of one of its Triton models, such as `sd_jobs`."""
    return key.pipelines is None or model.partition("_")[0] in key.pipelines


def visible_pipelines(key: ApiKey, pipelines: Mapping[str, T]) -> dict[str, T]:
    return {name: each for name, each in pipelines.items() if may_use(key, name)}


def visible_loras(key: ApiKey, names: list[str]) -> list[str]:
    return [name for name in names if key.loras is None or name in key.loras]


def unknown_model_error(model: str) -> PipelineNotFoundError:
    """A pipeline that a key may not use gets this too, so that the key can't tell whether there is one."""
    return PipelineNotFoundError(f"Request for unknown model: '{model[:80]}' is not found")


def apply_limits(key: ApiKey, pipeline: str, tensors: Tensors) -> Tensors:
    """Returns the tensors to send, or raises if they ask for more than the key may have.

    A tensor of the wrong type is passed over, since Triton will reject it.
    """
    if not may_use(key, pipeline):
        raise unknown_model_error(pipeline)
    if key.loras is not None:
        _check_loras(key.loras, tensors)
    if key.max_priority == 1:
        return tensors
    priorities = tensors.get("priority", np.full(tensors["seed"].shape, -1, np.int64))
    if priorities.dtype != np.int64:
        return tensors
    if np.any((priorities > 0) & (priorities < key.max_priority)):
        raise ApiError(403, "not_permitted", f"priority must be from {key.max_priority} to 9 with this key", "priority")
    return {**tensors, "priority": np.where(priorities == -1, max(DEFAULT_PRIORITY, key.max_priority), priorities)}


def _check_loras(allowed: list[str], tensors: Tensors) -> None:
    names = [name for text in _texts(tensors, "loras") for name in select_loras(text, "")]
    names += [name for text in _texts(tensors, "prompt") for name in select_loras("", text)]
    for name in names:
        if name not in allowed:
            message = f"This key may not use the LoRA {name}; it may use: {', '.join(allowed) or 'none'}"
            raise ApiError(403, "not_permitted", message, "loras")


def _texts(tensors: Tensors, name: str) -> list[str]:
    values = tensors.get(name, np.array([])).flat
    return [value.decode(errors="replace") for value in values if isinstance(value, bytes)]
