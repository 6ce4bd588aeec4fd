"""A model on this disk: its configs, where each part's weights are, and what is to be fused into them."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..checksums import cached_sha256
from ..errors import ExportError

TEXT_ENCODERS = ("text_encoder", "text_encoder_2")

Config = dict[str, Any]


@dataclass(frozen=True)
class Component:
    """One of a pipeline's models."""

    # What the user named to get it.
    label: str
    config: Config
    files: tuple[Path, ...] = ()
    variant: str | None = None
    # One file with the original trainers' tensor names, and not a folder in diffusers' format.
    is_checkpoint: bool = False


@dataclass(frozen=True)
class Source:
    label: str
    # Of the configs and tokenizers.
    folder: Path
    components: dict[str, Component]
    scheduler_config: Config
    # Each file, and its scale.
    loras: tuple[tuple[Path, float], ...] = ()
    # Each file, and the word that the user chose for it.
    embeddings: tuple[tuple[Path, str | None], ...] = ()
    clip_skip: int = 1
    index: Config = field(default_factory=dict)
    # Of a single file: what its trainer noted in it.
    header: dict[str, str] = field(default_factory=dict)

    @property
    def text_encoders(self) -> list[str]:
        return [name for name in TEXT_ENCODERS if name in self.components]

    @property
    def is_sdxl(self) -> bool:
        return "text_encoder_2" in self.components

    def class_of(self, component: str) -> str | None:
        return class_in(self.index, component)

    def digest(self, component: str) -> str:
        """Of the part as it is stored, before any adapter."""
        part = self.components[component]
        # Keys with an underscore say only who saved it, and where.
        config = json.dumps({key: value for key, value in part.config.items() if key[:1] != "_"}, sort_keys=True)
        return hashlib.sha256("".join([config, *map(cached_sha256, part.files)]).encode()).hexdigest()


def class_in(index: Config, component: str) -> str | None:
    entry = index.get(component)
    return entry[-1] if isinstance(entry, list) and entry else None


def read_config(label: str, folder: Path, file: str) -> Config:
    try:
        content = json.loads((folder / file).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        problem = "is missing" if isinstance(error, FileNotFoundError) else f"can't be read ({error})"
        raise ExportError(f"{label} is not a whole diffusers model: its {file} {problem}") from error
    if not isinstance(content, dict):
        raise ExportError(f"{label} is not a diffusers model: its {file} is not a JSON object")
    return content


def is_tiny(vae_config: Config) -> bool:
    return vae_config.get("_class_name") == "AutoencoderTiny"


def decoder_widths(vae_config: Config) -> list[int]:
    """The channels at each size, from the picture's own down."""
    if is_tiny(vae_config):
        return vae_config.get("decoder_block_out_channels", [64] * 4)[::-1]
    return vae_config.get("block_out_channels", [64])
