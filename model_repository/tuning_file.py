"""Reads and writes `tuning.json`: the defaults that `ops tune --apply` chose, and what it chose them for."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import field_validator

from ..client.errors import InvalidRequestError
from ..client.fields import FIELDS
from ..pipeline.request.input_values import read_input_value
from ..pipeline.spec.manifest import Defaults
from .configs import ensemble_config, write_ensemble
from .errors import NewerFormatError, RepositoryError, describe_problem
from .manifest_file import read_manifest, write_manifest
from .manifest_schema import StoredDefaults, StoredModel
from .repository import changing_pipeline

FORMAT_VERSION = 1
# Beside the manifest, once the pipeline has been tuned.
TUNING_FILE = "tuning.json"
# These defaults only stand in for what callers would send, so a tuning holds whatever they are.
_CALLERS_DEFAULTS = ("prompt", "negative_prompt", "strength", "strength_with_mask", "hires")


@dataclass(frozen=True)
class Tuning:
    """The result of tuning one model."""

    # The model that was tuned. An export of another model keeps the file, and doesn't use it.
    source: str
    # The defaults that tuning changed.
    defaults: dict[str, Any]
    # For people: the goal, and what was measured.
    evidence: dict[str, Any]
    # Export's defaults at the time. The tuning applies only while they stay the same.
    untuned: dict[str, Any]

    def applies_to(self, source: str, untuned: Defaults) -> bool:
        return source == self.source and tuned_under(self.untuned).items() <= asdict(untuned).items()


def tuned_under(defaults: dict[str, Any]) -> dict[str, Any]:
    """Returns those of export's defaults that a tuning depends on."""
    return {name: value for name, value in defaults.items() if name not in _CALLERS_DEFAULTS}


class StoredTuning(StoredModel):
    """The keys of `tuning.json`, format 1. Users have these files, so a change here needs a new format."""

    format_version: int
    source: str
    defaults: dict[str, int | float | str]
    evidence: dict[str, Any]
    untuned: dict[str, int | float | str]

    @field_validator("defaults", "untuned")
    @classmethod
    def _check_as_inputs(cls, defaults: dict[str, Any]) -> dict[str, Any]:
        """People edit this file, so each value must pass the check that it would get in a request."""
        for name, value in defaults.items():
            _check_default(name, value)
        return defaults


def read_tuning(repository: Path, name: str) -> Tuning | None:
    """Returns None if the pipeline has not been tuned."""
    path = repository / name / TUNING_FILE
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        if content["format_version"] > FORMAT_VERSION:
            raise NewerFormatError(path, content["format_version"], FORMAT_VERSION)
        stored = StoredTuning.model_validate(content)
    except (OSError, ValueError, KeyError, TypeError, InvalidRequestError) as error:
        raise RepositoryError(
            f"{path} can't be read ({describe_problem(error)}); mend it, or run `ops tune --reset`"
        ) from error
    return Tuning(stored.source, stored.defaults, stored.evidence, stored.untuned)


def write_tuning(tuning: Tuning, pipeline_folder: Path) -> None:
    stored = StoredTuning(
        format_version=FORMAT_VERSION,
        source=tuning.source,
        defaults=tuning.defaults,
        evidence=tuning.evidence,
        untuned=tuning.untuned,
    )
    (pipeline_folder / TUNING_FILE).write_text(json.dumps(stored.model_dump(), indent=2) + "\n", encoding="utf-8")


def store_tuning(repository: Path, name: str, tuning: Tuning | None) -> None:
    """Makes the tuned values the pipeline's defaults. With None, the pipeline gets export's defaults back."""
    with changing_pipeline(repository, name, without=(TUNING_FILE,)) as staging:
        manifest = read_manifest(repository, name)
        defaults = manifest.untuned_defaults
        if tuning:
            defaults = replace(defaults, **tuning.defaults)
            write_tuning(tuning, staging / name)
        manifest = replace(manifest, defaults=defaults)
        write_ensemble(staging, ensemble_config(manifest, runs_on=manifest.target))
        write_manifest(manifest, staging)


def _check_default(name: str, value: Any) -> None:
    if name not in StoredDefaults.model_fields:
        raise ValueError(f"{name} is not a default")
    field = FIELDS[name.removesuffix("_with_mask")]
    allowed_types = {"text": (str,), "integer": (int,), "number": (int, float)}[field.kind]
    if type(value) not in allowed_types:
        raise ValueError(f"{name} must be {field.allowed}")
    if isinstance(value, str):
        value = value.encode()
    # A request may send "" or -1 for "not given", but a default has to be a value.
    if read_input_value(field, value) is None:
        raise ValueError(f"{name} must be {field.allowed}")
