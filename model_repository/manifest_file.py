"""Reads and writes a pipeline's `manifest.json`, and upgrades the older format as it is read."""

import json
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ..pipeline.models import ARCHITECTURES
from ..pipeline.models.architecture import Architecture
from ..pipeline.spec.manifest import (
    Defaults,
    GraphRecord,
    HooksRecord,
    Limits,
    Manifest,
    MemoryRecord,
    PlanRecord,
    WeightsRecord,
)
from ..pipeline.spec.profiles import Profile, Shape
from .errors import NewerFormatError, RepositoryError, describe_problem
from .manifest_schema import FORMAT_VERSION, StoredManifest, StoredProfile

MANIFEST_FILE = "manifest.json"


def read_manifest(repository: Path, name: str) -> Manifest:
    """Raises RepositoryError if the file is missing, damaged or too new."""
    path = repository / name / MANIFEST_FILE
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if content["format_version"] > FORMAT_VERSION:
            raise NewerFormatError(path, content["format_version"], FORMAT_VERSION)
        if content["format_version"] == 1:
            _upgrade_format_1(content)
        return _from_stored(StoredManifest.model_validate(content))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise RepositoryError(
            f"{path} can't be read ({describe_problem(error)})", fix=f"run `ops export --name {name}` again"
        ) from error


def write_manifest(manifest: Manifest, repository: Path) -> None:
    text = json.dumps(_to_stored(manifest).model_dump(), indent=2)
    (repository / manifest.name / MANIFEST_FILE).write_text(text + "\n", encoding="utf-8")


def _upgrade_format_1(content: dict[str, Any]) -> None:
    """Format 1 had one record for both architectures, and no PyTorch weights, memory plan, hooks or previews."""
    architecture = content["architecture"]
    if architecture["pooled_width"]:
        architecture["kind"] = "sdxl"
    else:
        architecture["kind"] = "sd"
        del architecture["pooled_width"], architecture["zeros_for_no_negative"]
    # Only the PyTorch engine reads this. Its compiled text encoder is cut at the right layer already.
    architecture["clip_skip"] = 1
    architecture["loras"] = None
    for graph in content["graphs"].values():
        graph.update(fallback_reason=None, failed_build=None)
    for defaults in (content["defaults"], content["untuned_defaults"]):
        defaults.update(prompt=None, negative_prompt="", hires=0)
    content["limits"]["longest_side"] = None
    content.update(weights={}, torch_past_profiles=[], quantized=[], offloaded=[], memory=None, version=1, hooks=None)
    content["preview_decoder"] = None


def _from_stored(stored: StoredManifest) -> Manifest:
    architecture = _read_architecture(stored.architecture)
    memory = None
    if stored.memory:
        memory = MemoryRecord(**stored.memory.model_dump())
    hooks = None
    if stored.hooks:
        hooks = HooksRecord(**stored.hooks.model_dump())
    preview_decoder = None
    if stored.preview_decoder:
        preview_decoder = WeightsRecord(**stored.preview_decoder.model_dump())
    return Manifest(
        name=stored.name,
        version=stored.version,
        source=stored.source,
        family=stored.family,
        target=stored.target,
        precision=stored.precision,
        architecture=architecture,
        defaults=Defaults(**stored.defaults.model_dump()),
        untuned_defaults=Defaults(**stored.untuned_defaults.model_dump()),
        limits=Limits(**stored.limits.model_dump()),
        scheduler_class=stored.scheduler_class,
        scheduler_config=stored.scheduler_config,
        scheduler_corrections=stored.scheduler_corrections,
        graphs={graph: GraphRecord(**stored.graphs[graph].model_dump()) for graph in architecture.graphs},
        versions=stored.versions,
        engine=stored.engine,
        vae=stored.vae,
        adapters=stored.adapters,
        profiles={graph: list(map(_read_profile, profiles)) for graph, profiles in stored.profiles.items()},
        plans={graph: PlanRecord(**plan.model_dump()) for graph, plan in stored.plans.items()},
        weights={component: WeightsRecord(**each.model_dump()) for component, each in stored.weights.items()},
        torch_past_profiles=stored.torch_past_profiles,
        quantized=stored.quantized,
        offloaded=stored.offloaded,
        memory=memory,
        hooks=hooks,
        preview_decoder=preview_decoder,
    )


def _to_stored(manifest: Manifest) -> StoredManifest:
    """Most fields have the same name in the file. The schema rejects any that doesn't and is not converted here."""
    architecture = manifest.architecture
    architecture_keys = _architecture_schema(architecture.kind).validate_python(architecture.to_stored())
    return StoredManifest.model_validate(
        {
            **asdict(manifest),
            "format_version": FORMAT_VERSION,
            "architecture": {"kind": architecture.kind, **architecture_keys},
            "profiles": {graph: list(map(_store_profile, profiles)) for graph, profiles in manifest.profiles.items()},
        }
    )


def _read_architecture(stored: dict[str, Any]) -> Architecture:
    keys = dict(stored)
    kind = keys.pop("kind")
    return ARCHITECTURES[kind].from_stored(_architecture_schema(kind).validate_python(keys))


@cache
def _architecture_schema(kind: str) -> TypeAdapter[Any]:
    return TypeAdapter(ARCHITECTURES[kind].stored_schema)


def _read_profile(stored: StoredProfile) -> Profile:
    return Profile(Shape(*stored.smallest), Shape(*stored.usual), Shape(*stored.largest))


def _store_profile(profile: Profile) -> StoredProfile:
    smallest, usual, largest = (shape.as_list() for shape in profile.shapes)
    return StoredProfile(smallest=smallest, usual=usual, largest=largest)
