"""Writes the models that the supervisor gives to Triton. They are made from the manifest at each start.

So a repository of any age gets today's worker. Its own configs are for stock Triton, and are not read.
"""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from ..model_repository.configs import ensemble_config, stage_config, write_ensemble, write_model
from ..model_repository.manifest_file import write_manifest
from ..pipeline.spec.manifest import API_MODELS, DEVICES_PARAMETER, Limits, Manifest, model_name
from ..runtime.state.run_folder import DEVICE_PARAMETER, STAGES_PARAMETER, HostedStage, device_model_name
from .model_wrapper import wrap_model
from .placement import Placement

# The stages that are Triton models of their own. `denoise` runs within each device's model.
_OWN_STAGES = ("prepare", "finish")


@dataclass(frozen=True)
class ServedPipeline:
    """One version of a pipeline, as one Triton serves it."""

    manifest: Manifest
    placement: Placement
    # Where the version's models are when it is loaded. A later export moves them.
    folder: Path = Path()
    repository: Path = Path()
    # A reload loads the stages again under new names, which end in this.
    reload_id: str = ""
    # The manifest's own, unless this machine needs smaller tiles than those.
    limits: Limits | None = None

    @property
    def title(self) -> str:
        return f"{self.manifest.name}, version {self.manifest.version}"

    @property
    def as_served(self) -> Manifest:
        """The manifest that Triton's models get, with this machine's limits."""
        return replace(self.manifest, limits=self.limits or self.manifest.limits)

    @property
    def stage_models(self) -> list[str]:
        return [model_name(self.manifest.name, part, self.reload_id) for part in _OWN_STAGES]

    @property
    def hosted_stages(self) -> dict[str, HostedStage]:
        """Its `denoise` stages, by device."""
        devices, folder = list(self.placement.devices), str(self.folder.relative_to(self.repository))
        return {
            device: HostedStage(self.manifest.name, self.reload_id, devices, number, folder)
            for number, device in enumerate(devices)
        }

    def write_models(self, models: Path, with_api_models: bool) -> list[str]:
        """Writes its own models, except the ensemble, into the folder `models`, and returns their names."""
        manifest, names = self.as_served, []
        (models / manifest.name).mkdir(parents=True, exist_ok=True)
        write_manifest(manifest, models)
        parts: tuple[str, ...] = _OWN_STAGES
        if with_api_models:
            parts += API_MODELS
        for part in parts:
            config = stage_config(part, manifest)
            config.name = model_name(manifest.name, part, self.reload_id)
            config.parameters[DEVICES_PARAMETER].string_value = ",".join(self.placement.devices)
            write_model(models, part, config)
            wrap_model(models / config.name)
            names.append(config.name)
        self._copy_prepare_files(models)
        return names

    def write_ensemble(self, models: Path) -> None:
        runs_on = self.manifest.target if self.placement.on_gpu else "cpu"
        config = ensemble_config(self.as_served, runs_on, self.reload_id)
        for step in config.ensemble_scheduling.step:
            if step.model_name not in self.stage_models:
                step.model_name = device_model_name(self.placement.devices[0])
        write_ensemble(models, config)

    def _copy_prepare_files(self, models: Path) -> None:
        """Gives the first stage the files that export put beside its `model.py`, such as the tokenizers.

        A link would lead to the next export's file.
        """
        name = self.manifest.name
        for file in (self.folder / model_name(name, "prepare") / "1").iterdir():
            if file.is_file() and file.name != "model.py":
                shutil.copyfile(file, models / model_name(name, "prepare", self.reload_id) / "1" / file.name)


def write_device_model(models: Path, device: str, pipelines: list[ServedPipeline]) -> str:
    """Writes the model that runs the workers on a device, starting with these pipelines'. Returns its name."""
    stages = [each.hosted_stages[device] for each in pipelines if device in each.placement.devices]
    config = stage_config("workers", pipelines[0].manifest)
    config.name = device_model_name(device)
    config.parameters[DEVICE_PARAMETER].string_value = device
    config.parameters[STAGES_PARAMETER].string_value = json.dumps(stages)
    write_model(models, "workers", config)
    wrap_model(models / config.name)
    return config.name
