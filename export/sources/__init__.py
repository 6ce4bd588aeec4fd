"""Finds the model to export, and all that the user adds to it. Bad input is reported before torch is imported."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..demo import DEMO_FOLDERS
from ..errors import ExportError
from ..settings import SourceOptions
from .adapters.lora_files import find_lora_files
from .checkpoints import open_checkpoint, open_controlnet_file, open_vae_file
from .folders import Folder, find_folder, read_pipeline, with_weights
from .source import Component, Source, read_config
from .supported import check_components, check_controlnet, check_options, check_vae
from .transformer_checkpoints import open_transformer_checkpoint, recipe_for_checkpoint
from .weight_files import read_shapes


@dataclass(frozen=True)
class PendingSource:
    """A source whose configs have been read and checked, but whose weights have not been located or downloaded."""

    source: Source
    # For each component whose weights are yet to be found: the folder, and the subfolder in it.
    weight_folders: dict[str, tuple[Folder, str]]
    source_options: SourceOptions

    @property
    def needs_download(self) -> bool:
        return any(folder.hub_id for folder, _ in self.weight_folders.values())

    def with_weights(self) -> Source:
        """Finds each component's weights, downloading them if necessary, and returns the complete source."""
        source, variant = self.source, self.source_options.variant
        found = {
            name: with_weights(source.components[name], folder, subfolder, variant, self.source_options.allow_pickle)
            for name, (folder, subfolder) in self.weight_folders.items()
        }
        if variant and all(component.variant != variant for component in found.values()):
            raise ExportError(f"{source.label} has no {variant} variant; leave out --variant")
        return replace(source, components=source.components | found)


def open_source(model: str, source_options: SourceOptions | None = None, prediction_type: str | None = None) -> Source:
    """Opens a model with its weights. It takes what `open_without_weights` takes."""
    return open_without_weights(model, source_options, prediction_type).with_weights()


def open_without_weights(
    model: str, source_options: SourceOptions | None = None, prediction_type: str | None = None
) -> PendingSource:
    """Reads and checks a model's configs. `model` is a checkpoint, a diffusers folder, a Hugging Face id or `demo`."""
    options = source_options or SourceOptions()
    loras = tuple((file, scale) for path, scale in options.loras for file in find_lora_files(path))
    # This rejects a damaged file or a pickle before anything is downloaded.
    for path, _ in (*loras, *options.embeddings):
        read_shapes(path, options.allow_pickle)
    source, folder = _open_model(model, options, prediction_type)
    check_options(source, options, prediction_type)
    weight_folders = {}
    if folder:
        weight_folders = {name: (folder, name) for name, component in source.components.items() if not component.files}

    if options.vae:
        if (path := Path(options.vae).expanduser()).is_file():
            vae = open_vae_file(path, source.components["vae"], options.allow_pickle)
            weight_folders.pop("vae", None)
        else:
            vae, weight_folders["vae"] = _open_lone_component("vae", options.vae)
        check_vae(source, vae)
        source = replace(source, components=source.components | {"vae": vae})
    if options.controlnet:
        if (path := Path(options.controlnet).expanduser()).is_file():
            controlnet = open_controlnet_file(path, source.components["unet"], options.allow_pickle)
        else:
            controlnet, weight_folders["controlnet"] = _open_lone_component("controlnet", options.controlnet)
        check_controlnet(source, controlnet)
        source = replace(source, components=source.components | {"controlnet": controlnet})
    check_components(source)
    source = replace(source, loras=loras, embeddings=options.embeddings, clip_skip=options.clip_skip)
    return PendingSource(source, weight_folders, options)


def _open_model(model: str, source_options: SourceOptions, prediction_type: str | None) -> tuple[Source, Folder | None]:
    """Reads the model's configs. It also returns the folder that has any weights which are yet to be found."""
    path, folder = Path(model).expanduser(), None
    if model in DEMO_FOLDERS:
        folder = Folder(model, DEMO_FOLDERS[model])
    elif not path.is_file():
        folder = find_folder(model, "--model", revision=source_options.revision)
    if source_options.revision and not (folder and folder.hub_id):
        raise ExportError(f"--revision is for a Hugging Face id, and {model} is on this disk; leave it out")
    if not folder:
        shapes = read_shapes(path, source_options.allow_pickle)
        if recipe := recipe_for_checkpoint(shapes):
            return open_transformer_checkpoint(path, shapes, recipe, source_options)
        return open_checkpoint(path, shapes, source_options, prediction_type), None
    if source_options.config:
        raise ExportError(f"--config is for a single file, and {model} has its own configs; leave it out")
    return read_pipeline(folder, source_options.safety_checker, source_options.t5), folder


def _open_lone_component(name: str, named: str) -> tuple[Component, tuple[Folder, str]]:
    """Reads the config of a VAE or ControlNet that has a folder to itself, or is part of another pipeline.

    It also returns the folder and the subfolder that hold the weights.
    """
    folder = find_folder(named, f"--{name}", ["config.json", f"{name}/config.json"])
    subfolder = name if (folder.path / name / "config.json").is_file() else ""
    config = read_config(folder.label, folder.path / subfolder, "config.json")
    return Component(folder.label, config), (folder, subfolder)
