"""A pipeline's tuning profile: the defaults that `ops tune --apply` chose, and what it chose them for."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..client.errors import InvalidRequestError
from ..client.fields import FIELDS
from ..pipeline.request.input_values import read_cell
from ..pipeline.spec.manifest import PROFILE_FILE, Defaults, Manifest, NewerFormatError, RepositoryError
from .configs import ensemble_config, write_ensemble
from .repository import changing_pipeline

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Tuning:
    # The model that it holds for. An export of another keeps the file, and doesn't use it.
    source: str
    defaults: dict[str, Any]
    # For people: the goal, and what was measured.
    evidence: dict[str, Any]
    # Export's defaults at the time. It holds only while those do.
    untuned: dict[str, Any] = field(default_factory=dict)

    def holds_for(self, source: str, untuned: Defaults) -> bool:
        return source == self.source and self.untuned.items() <= vars(untuned).items()

    def write(self, pipeline_folder: Path) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **vars(self)}, indent=2)
        (pipeline_folder / PROFILE_FILE).write_text(text + "\n", encoding="utf-8")


def read_tuning(repository: Path, name: str) -> Tuning | None:
    path = repository / name / PROFILE_FILE
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_text(encoding="utf-8-sig"))
        if (version := stored.pop("format_version")) > FORMAT_VERSION:
            raise NewerFormatError(
                f"{path} has format version {version}, and this sdtriton reads up to {FORMAT_VERSION}; upgrade sdtriton"
            )
        tuning = Tuning(**stored)
        _check(Defaults(**tuning.untuned))
        _check(Defaults(**tuning.defaults))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, InvalidRequestError) as error:
        raise RepositoryError(f"{path} can't be read ({error}); mend it, or run `ops tune --reset`") from error
    return tuning


def store_tuning(repository: Path, name: str, tuning: Tuning | None) -> None:
    """With None, the pipeline gets export's defaults back."""
    with changing_pipeline(repository, name, without=(PROFILE_FILE,)) as staging:
        manifest = Manifest.read(repository, name)
        manifest = replace(manifest, defaults=replace(manifest.untuned_defaults, **tuning.defaults if tuning else {}))
        write_ensemble(staging, ensemble_config(manifest, runs_on=manifest.target))
        manifest.write(staging)
        if tuning:
            tuning.write(staging / name)


def _check(defaults: Defaults) -> None:
    for name, value in vars(defaults).items():
        rule = FIELDS[name.removesuffix("_with_mask")]
        is_whole = rule.kind != "integer" or isinstance(value, int)
        if not is_whole or read_cell(rule, value.encode() if rule.kind == "text" else value + 0) is None:
            raise ValueError(f"{name} must be {rule.allowed}")
