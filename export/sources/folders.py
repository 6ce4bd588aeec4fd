"""Models in diffusers' format, in a folder or on the hub. Their configs are checked before any weights are fetched."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import ExportError
from .hub import HUB_ID, download
from .source import TEXT_ENCODERS, Component, Source, class_in, read_config
from .supported import check_components, check_pipeline
from .weight_files import WEIGHT_SUFFIXES, find_files, read_shapes

_COMPONENTS = (*TEXT_ENCODERS, "unet", "vae", "safety_checker")
_CONFIGS = [
    "model_index.json",
    *(f"{each}/*.json" for each in (*_COMPONENTS, "scheduler", "feature_extractor", "tokenizer", "tokenizer_2")),
    "tokenizer*/merges.txt",
]
_SHARD = "-?????-of-?????"


@dataclass(frozen=True)
class Folder:
    # Clients can read it, so it leaves out where a folder is.
    label: str
    path: Path
    # For one that is being filled from the hub.
    hub_id: str | None = None
    revision: str | None = None

    def fetch(self, patterns: list[str]) -> None:
        if self.hub_id:
            # At the commit that the configs are from, which names their folder.
            download(self.hub_id, patterns, self.path.name)


def find_folder(named: str, flag: str, configs: list[str] = _CONFIGS, revision: str | None = None) -> Folder:
    path = Path(named).expanduser()
    if path.is_dir():
        return Folder(path.resolve().name, path)
    if HUB_ID.fullmatch(named) and not path.exists() and path.suffix not in WEIGHT_SUFFIXES:
        fix = "try --model demo" if flag == "--model" else f"give {flag} a folder"
        return Folder(named, download(named, configs, revision, fix), named, revision)
    takes = "a diffusers folder" if flag == "--config" else "a .safetensors file, a diffusers folder"
    kind = "file" if path.suffix in WEIGHT_SUFFIXES and not path.exists() else "folder"
    raise ExportError(f"There is no {kind} {named}; {flag} takes {takes} or a Hugging Face id")


def read_pipeline(folder: Folder, wants_safety_checker: bool = True) -> Source:
    """Its configs alone."""
    label, path = folder.label, folder.path
    if not (path / "model_index.json").exists():
        raise ExportError(
            f"{label} is not a diffusers pipeline: its model_index.json is missing. "
            "For a single .safetensors checkpoint, download the file and give its path"
        )
    index = read_config(label, path, "model_index.json")
    check_pipeline(label, index)
    names = [
        name for name in _COMPONENTS if class_in(index, name) and (wants_safety_checker or name != _COMPONENTS[-1])
    ]
    components = {name: Component(label, read_config(label, path, f"{name}/config.json")) for name in names}
    source = Source(label, path, components, read_config(label, path, "scheduler/scheduler_config.json"), index=index)
    check_components(source)
    return source


def with_weights(
    component: Component, folder: Folder, subfolder: str, variant: str | None, allow_pickle: bool
) -> Component:
    """Only one set is fetched, though a repository often holds fp16, non-EMA and pickled twins."""
    for suffix in ("safetensors", "bin"):
        for each in dict.fromkeys((variant, None, "fp16")):
            stem = f"*model.{each}" if each else "*model"
            patterns = [f"{stem}.{suffix}", f"{stem}{_SHARD}.{suffix}"]
            if suffix == "safetensors" or allow_pickle:
                wanted = [*patterns, f"*model.{suffix}.index*.json"]
                folder.fetch([str(Path(subfolder, pattern)) for pattern in wanted])
            if files := [file for pattern in patterns for file in find_files(folder.path / subfolder, pattern)]:
                for file in files:
                    read_shapes(file, allow_pickle)
                return replace(component, files=tuple(files), variant=each)
    fix = "if it has only pickles (.bin) and you trust them, pass --allow-pickle"
    if subfolder == "safety_checker":
        fix = "add them, or pass --no-safety-checker"
    raise ExportError(f"{folder.label} has no .safetensors weights in {subfolder or '.'}/; {fix}")
