"""Finds the model to export, and all that the user adds to it. What is wrong is named before torch is imported."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..demo import MODEL_FOLDER
from ..errors import ExportError
from ..settings import SourceOptions
from .adapters.lora_files import find_lora_files
from .checkpoints import open_checkpoint, open_controlnet_file, open_vae_file
from .folders import Folder, find_folder, read_pipeline, with_weights
from .source import Component, Source, read_config
from .supported import check_components, check_controlnet, check_vae
from .weight_files import read_shapes


@dataclass(frozen=True)
class PendingSource:
    """A source whose configs have been read and checked. No weights have been fetched."""

    source: Source
    # By part: the folder, and the subfolder in it, of those whose weights are yet to be found.
    weight_folders: dict[str, tuple[Folder, str]]
    source_options: SourceOptions

    @property
    def needs_download(self) -> bool:
        return any(folder.hub_id for folder, _ in self.weight_folders.values())

    def with_weights(self) -> Source:
        source, source_options = self.source, self.source_options
        found = {
            name: with_weights(source.components[name], *place, source_options.variant, source_options.allow_pickle)
            for name, place in self.weight_folders.items()
        }
        if source_options.variant and all(component.variant != source_options.variant for component in found.values()):
            raise ExportError(f"{source.label} has no {source_options.variant} variant; leave out --variant")
        return replace(source, components=source.components | found)


def open_source(model: str, source_options: SourceOptions | None = None, prediction_type: str | None = None) -> Source:
    return open_without_weights(model, source_options, prediction_type).with_weights()


def open_without_weights(
    model: str, source_options: SourceOptions | None = None, prediction_type: str | None = None
) -> PendingSource:
    """`model` is a checkpoint file, a diffusers folder, a Hugging Face id or `demo`."""
    source_options = source_options or SourceOptions()
    loras = tuple((file, scale) for path, scale in source_options.loras for file in find_lora_files(path))
    for path, _ in (*loras, *source_options.embeddings):
        read_shapes(path, source_options.allow_pickle)
    source, folder = _open_model(model, source_options, prediction_type)
    weight_folders = {name: (folder, name) for name in source.components} if folder else {}
    for name, named, open_file, check in (
        ("vae", source_options.vae, open_vae_file, check_vae),
        ("controlnet", source_options.controlnet, open_controlnet_file, check_controlnet),
    ):
        if not named:
            continue
        if (path := Path(named).expanduser()).is_file():
            component = open_file(
                path, source.components[name if name == "vae" else "unet"], source_options.allow_pickle
            )
            weight_folders.pop(name, None)
        else:
            component, weight_folders[name] = _open_lone_component(name, named)
        check(source, component)
        source = replace(source, components={**source.components, name: component})
    check_components(source)
    source = replace(source, loras=loras, embeddings=source_options.embeddings, clip_skip=source_options.clip_skip)
    return PendingSource(source, weight_folders, source_options)


def _open_model(model: str, source_options: SourceOptions, prediction_type: str | None) -> tuple[Source, Folder | None]:
    path, folder = Path(model).expanduser(), None
    if model == "demo":
        folder = Folder(model, MODEL_FOLDER)
    elif not path.is_file():
        folder = find_folder(model, "--model", revision=source_options.revision)
    if source_options.revision and not (folder and folder.hub_id):
        raise ExportError(f"--revision is for a Hugging Face id, and {model} is on this disk; leave it out")
    if not folder:
        return open_checkpoint(path, source_options, prediction_type), None
    if source_options.config:
        raise ExportError(f"--config is for a single file, and {model} has its own configs; leave it out")
    return read_pipeline(folder, source_options.safety_checker), folder


def _open_lone_component(name: str, named: str) -> tuple[Component, tuple[Folder, str]]:
    """A model by itself, or another pipeline's."""
    folder = find_folder(named, f"--{name}", ["config.json", f"{name}/config.json"])
    subfolder = name if (folder.path / name / "config.json").is_file() else ""
    config = read_config(folder.label, folder.path / subfolder, "config.json")
    return Component(folder.label, config), (folder, subfolder)
