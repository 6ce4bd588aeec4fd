"""Reads PEFT's config of a LoRA, which holds its alpha.

PEFT keeps that apart from the tensors: in a file beside them or, through diffusers, in their header.
"""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import ExportError
from ..source import Config
from ..weight_files import find_files, read_metadata

# What PEFT puts before each tensor's name.
PEFT_PREFIX = "base_model.model."
_CONFIG_FILE = "adapter_config.json"
# With these, an adapter is more than a sum with the model's own weights.
_OTHER_METHODS = ("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "use_bdlora")
# These change the model's weights before training starts, and the adapter fits only the changed ones.
_WEIGHT_CHANGING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


@dataclass(frozen=True)
class PeftConfig:
    """The settings that PEFT trained a LoRA with."""

    # What an error calls this config.
    label: str
    # diffusers starts each key with its component's name, unless the file is for one model.
    settings: Config

    def scale(self, component: str, layer: str, rank: int | None) -> float:
        """Returns the factor on the layer's product. `rank` is None if its tensors don't show it."""
        settings = self._settings_of(component)
        if not settings:
            return 1
        self._check_method(settings)
        try:
            # A LoHa's or a LoKr's has the shorter name.
            usual_alpha = settings.get("lora_alpha", settings.get("alpha"))
            alpha = float(_by_pattern(settings.get("alpha_pattern"), layer, usual_alpha))
            stated_rank = int(_by_pattern(settings.get("rank_pattern"), layer, settings.get("r", rank)))
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError, re.error) as error:
            raise ExportError(f"{self.label} gives no lora_alpha and r for {layer}; download it again") from error
        if rank not in (None, stated_rank):
            raise ExportError(
                f"{self.label} is another LoRA's: it gives {layer} the rank {stated_rank}, and the tensors have "
                f"{rank}; use the one that was saved with them"
            )
        if settings.get("use_rslora"):
            return alpha / math.sqrt(stated_rank)
        return alpha / stated_rank

    @property
    def model_class(self) -> str | None:
        """The class of the model that the LoRA was trained on, if the config says."""
        return (self.settings.get("auto_mapping") or {}).get("base_model_class")

    def _settings_of(self, component: str) -> Config:
        """Returns the settings that apply to one component."""
        prefix = f"{component}."
        own = {key.removeprefix(prefix): value for key, value in self.settings.items() if key.startswith(prefix)}
        return own or {key: value for key, value in self.settings.items() if "." not in key}

    def _check_method(self, settings: Config) -> None:
        """Raises ExportError for a variant of LoRA that can't simply be added to the model's weights."""
        methods = [key for key in _OTHER_METHODS if settings.get(key)]
        if (start := str(settings.get("init_lora_weights")).lower()).startswith(_WEIGHT_CHANGING_INITS):
            methods.append(f"init_lora_weights={start}")
        if methods:
            raise ExportError(
                f"{self.label} has {methods[0]}, so it can't be added to a model as a plain LoRA; "
                "merge it with PEFT, and export the merged model"
            )


def read_peft_config(path: Path, keys: list[str]) -> PeftConfig:
    """Returns the config of the LoRA at `path`, whose tensors are `keys`. It is empty if PEFT didn't write the file."""
    if in_header := read_metadata(path).get("lora_adapter_metadata"):
        return _parse(f"The PEFT config in {path.name}", in_header)
    has_peft_names = any(mark in key for key in keys for mark in (".lora_A.", ".hada_", ".lokr_"))
    needs_alpha = has_peft_names and not any(key.endswith(".alpha") for key in keys)
    is_from_peft = path.stem == "adapter_model" or any(PEFT_PREFIX in key for key in keys)
    config_file = path.with_name(_CONFIG_FILE)
    config_is_for_another_file = not is_from_peft and find_files(path.parent, "adapter_model.*")
    if needs_alpha and config_file.is_file() and not config_is_for_another_file:
        return _parse(f"The {_CONFIG_FILE} beside {path.name}", config_file.read_bytes())
    if needs_alpha and is_from_peft:
        raise ExportError(
            f"{path.name} is a PEFT adapter, whose strength is the lora_alpha in its {_CONFIG_FILE}; "
            "put that file beside it"
        )
    return PeftConfig(path.name, {})


def _parse(label: str, text: str | bytes) -> PeftConfig:
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ExportError(f"{label} can't be read ({error}); download it again") from error
    if not isinstance(settings, dict):
        raise ExportError(f"{label} is not a JSON object; download it again")
    return PeftConfig(label, settings)


def _by_pattern(patterns: Config | None, layer: str, default: Any) -> Any:
    """Returns the value of the first pattern that matches the layer, or else `default`.

    As in PEFT, a pattern is a regular expression for the end of a layer's name.
    """
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", layer):
            return value
    return default
