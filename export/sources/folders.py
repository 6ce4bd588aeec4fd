"""Opens models in diffusers' format, in a folder or on the hub. Configs are checked before any weights are fetched."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import ExportError
from .hub import HUB_ID, download
from .source import TEXT_ENCODERS, Component, Source, class_in, read_config
from .supported import check_components, check_pipeline, recipe_for
from .weight_files import WEIGHT_SUFFIXES, find_files, read_shapes

_COMPONENTS = (*TEXT_ENCODERS, "unet", "transformer", "vae", "safety_checker")
_CONFIGS = [
    "model_index.json",
    *(f"{each}/*.json" for each in (*_COMPONENTS, "scheduler", "feature_extractor", "tokenizer*")),
    "tokenizer*/chat_template.jinja",
    "tokenizer*/merges.txt",
]
_SHARD = "-?????-of-?????"


@dataclass(frozen=True)
class Folder:
    """A model's folder: the user's own, or one in Hugging Face's cache."""

    # Clients can read the label, so it leaves out where a folder is.
    label: str
    path: Path
    # These are set for a folder that is being filled from the hub.
    hub_id: str | None = None
    revision: str | None = None

    def fetch(self, patterns: list[str]) -> None:
        """Downloads the files that match, if the folder is from the hub."""
        if self.hub_id:
            # The folder is named for the configs' commit, and the weights must be from the same one.
            download(self.hub_id, patterns, self.path.name)


def find_folder(named: str, flag: str, configs: list[str] = _CONFIGS, revision: str | None = None) -> Folder:
    """Returns the folder that the user named with `flag`. For a Hugging Face id it downloads only `configs`."""
    path = Path(named).expanduser()
    if path.is_dir():
        return Folder(path.resolve().name, path)
    if HUB_ID.fullmatch(named) and not path.exists() and path.suffix not in WEIGHT_SUFFIXES:
        fix = "try --model demo" if flag == "--model" else f"give {flag} a folder"
        return Folder(named, download(named, configs, revision, fix), named, revision)
    takes = "a diffusers folder"
    if flag != "--config":
        takes = f"a .safetensors file, {takes}"
    kind = "file" if path.suffix in WEIGHT_SUFFIXES and not path.exists() else "folder"
    raise ExportError(f"There is no {kind} {named}; {flag} takes {takes} or a Hugging Face id")


def read_pipeline(folder: Folder, wants_safety_checker: bool = True, wants_t5: bool = True) -> Source:
    """Reads and checks a pipeline's configs. The source that it returns has no weight files yet."""
    label, path = folder.label, folder.path
    if not (path / "model_index.json").exists():
        raise ExportError(
            f"{label} is not a diffusers pipeline: its model_index.json is missing. "
            "For a single .safetensors checkpoint, download the file and give its path"
        )
    index = read_config(label, path, "model_index.json")
    check_pipeline(label, index)
    recipe, unwanted = recipe_for(index), set()
    if recipe:
        unwanted = set(_COMPONENTS) - {"vae", *recipe.architecture.component_classes}
    if recipe and not wants_t5 and recipe.optional_encoder:
        unwanted.add(recipe.optional_encoder)
    if not wants_safety_checker:
        unwanted.add("safety_checker")
    components = {}
    for name in (name for name in _COMPONENTS if class_in(index, name) and name not in unwanted):
        config = read_config(label, path, f"{name}/config.json")
        components[name] = Component(label, recipe.trimmed(name, config) if recipe else config)
    scheduler_config = read_config(label, path, "scheduler/scheduler_config.json")
    source = Source(label, path, components, scheduler_config, index=index, recipe=recipe)
    check_components(source)
    return source


def with_weights(
    component: Component, folder: Folder, subfolder: str, variant: str | None, allow_pickle: bool
) -> Component:
    """Returns the component with its weight files, which are downloaded if necessary.

    Only one set is fetched, though a repository often also holds fp16, non-EMA and pickled copies.
    """
    for suffix in ("safetensors", "bin"):
        for candidate in dict.fromkeys((variant, None, "fp16")):
            stem = f"*model.{candidate}" if candidate else "*model"
            patterns = [f"{stem}.{suffix}", f"{stem}{_SHARD}.{suffix}"]
            if suffix == "safetensors" or allow_pickle:
                wanted = [*patterns, f"*model.{suffix}.index*.json"]
                folder.fetch([str(Path(subfolder, pattern)) for pattern in wanted])
            if files := [file for pattern in patterns for file in find_files(folder.path / subfolder, pattern)]:
                for file in files:
                    read_shapes(file, allow_pickle)
                return replace(component, files=tuple(files), variant=candidate)
    fix = "if it has only pickles (.bin) and you trust them, pass --allow-pickle"
    if subfolder == "safety_checker":
        fix = "add them, or pass --no-safety-checker"
    raise ExportError(f"{folder.label} has no .safetensors weights in {subfolder or '.'}/; {fix}")
