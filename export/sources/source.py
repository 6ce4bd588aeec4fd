"""A source is a model to export: its configs, its weight files, and the adapters to fuse into them."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checksums import cached_sha256
from ..errors import ExportError

if TYPE_CHECKING:
    from ..architectures.recipe import TransformerRecipe

TEXT_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3")

Config = dict[str, Any]


@dataclass(frozen=True)
class Component:
    """One of a pipeline's models, such as its UNet or its VAE."""

    # What the user named to get it.
    label: str
    config: Config
    files: tuple[Path, ...] = ()
    variant: str | None = None
    # Whether it is one file with the original trainers' tensor names, and not a folder in diffusers' format.
    is_checkpoint: bool = False


@dataclass(frozen=True)
class Source:
    """A diffusers pipeline or a single-file checkpoint, with all that the user added to it."""

    # The model's id, or the name of its file or folder.
    label: str
    # The folder of the configs and tokenizers.
    folder: Path
    components: dict[str, Component]
    scheduler_config: Config
    # Each file, and its scale.
    loras: tuple[tuple[Path, float], ...] = ()
    # Each file, and the word that the user chose for it.
    embeddings: tuple[tuple[Path, str | None], ...] = ()
    clip_skip: int = 1
    # The content of model_index.json.
    index: Config = field(default_factory=dict)
    # The metadata that the trainer put in a single-file checkpoint.
    header: dict[str, str] = field(default_factory=dict)
    # None for a model with a UNet.
    recipe: "TransformerRecipe | None" = None

    @property
    def denoiser(self) -> str:
        """The name of the component that denoises."""
        return "transformer" if self.recipe else "unet"

    @property
    def text_encoders(self) -> list[str]:
        return [name for name in TEXT_ENCODERS if name in self.components]

    @property
    def is_sdxl(self) -> bool:
        return "text_encoder_2" in self.components and not self.recipe

    def class_of(self, component: str) -> str | None:
        """Returns the class that model_index.json gives a component, or None if it has no such component."""
        return class_in(self.index, component)

    def digest(self, component: str) -> str:
        """Returns a checksum of the component's config and weights as they are stored, before any adapter."""
        stored = self.components[component]
        # Keys with an underscore say only who saved it, and where.
        config = json.dumps(
            {key: value for key, value in stored.config.items() if not key.startswith("_")}, sort_keys=True
        )
        return hashlib.sha256("".join([config, *map(cached_sha256, stored.files)]).encode()).hexdigest()


def class_in(index: Config, component: str) -> str | None:
    """Returns a component's class from a model_index.json, whose entries are `[library, class]`."""
    entry = index.get(component)
    return entry[-1] if isinstance(entry, list) and entry else None


def read_config(label: str, folder: Path, file: str) -> Config:
    """Reads a JSON config. `label` names the model in an error."""
    try:
        content = json.loads((folder / file).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        problem = "is missing" if isinstance(error, FileNotFoundError) else f"can't be read ({error})"
        raise ExportError(f"{label} is not a whole diffusers model: its {file} {problem}") from error
    if not isinstance(content, dict):
        raise ExportError(f"{label} is not a diffusers model: its {file} is not a JSON object")
    return content


def is_tiny(vae_config: Config) -> bool:
    """Tells whether the VAE is a tiny autoencoder, such as TAESD."""
    return vae_config.get("_class_name") == "AutoencoderTiny"


def decoder_widths(vae_config: Config) -> list[int]:
    """Returns the decoder's channels at each resolution, from the image's own down."""
    if is_tiny(vae_config):
        return vae_config.get("decoder_block_out_channels", [64] * 4)[::-1]
    return vae_config.get("block_out_channels", [64])
