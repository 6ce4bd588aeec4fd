"""Writes the models that the supervisor gives to Triton. They are made from the manifest at each start.

So a repository of any age gets today's worker. Its own configs are for stock Triton, and are not read.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from ..model_repository.configs import ensemble_config, stage_config, write_ensemble, write_model
from ..model_repository.manifest_file import write_manifest
from ..pipeline.spec.manifest import API_MODELS, DEVICES_PARAMETER, Limits, Manifest, model_name, worker_parts
from .model_wrapper import wrap_model
from .placement import Placement


@dataclass(frozen=True)
class ServedPipeline:
    """A pipeline as one Triton serves it."""

    manifest: Manifest
    placement: Placement
    # A reload loads the stages again under new names, which end in this.
    reload_id: str = ""
    # The manifest's own, unless this machine needs smaller tiles than those.
    limits: Limits | None = None

    @property
    def as_served(self) -> Manifest:
        """The manifest that Triton's models get, with this machine's limits."""
        return replace(self.manifest, limits=self.limits or self.manifest.limits)

    @property
    def stages(self) -> tuple[str, ...]:
        return "prepare", *worker_parts(len(self.placement.devices)), "finish"

    def model_names(self, parts: tuple[str, ...]) -> list[str]:
        return [model_name(self.manifest.name, part, self.reload_id) for part in parts]

    def write_models(self, repository: Path, models: Path, with_api_models: bool) -> list[str]:
        """Writes every model but the ensemble into the folder `models`, and returns their names."""
        manifest, workers = self.as_served, worker_parts(len(self.placement.devices))
        (models / manifest.name).mkdir(parents=True, exist_ok=True)
        write_manifest(manifest, models)
        parts = self.stages
        if with_api_models:
            parts += API_MODELS
        for part, name in zip(parts, self.model_names(parts), strict=True):
            template = workers[0] if part in workers else part
            config = stage_config(template, manifest)
            config.name = name
            config.parameters[DEVICES_PARAMETER].string_value = ",".join(self.placement.devices)
            write_model(models, template, config)
            wrap_model(models / name)
        self._link_prepare_files(repository, models)
        return self.model_names(parts)

    def _link_prepare_files(self, repository: Path, models: Path) -> None:
        """Gives the first stage the files that export put beside its `model.py`, such as the tokenizers."""
        name = self.manifest.name
        for file in (repository / model_name(name, "prepare") / "1").iterdir():
            if file.is_file() and file.name != "model.py":
                link = models / model_name(name, "prepare", self.reload_id) / "1" / file.name
                link.unlink(missing_ok=True)
                link.symlink_to(file)

    def write_ensemble(self, models: Path) -> None:
        runs_on = self.manifest.target if self.placement.on_gpu else "cpu"
        write_ensemble(models, ensemble_config(self.as_served, runs_on, self.reload_id))
