"""Makes versions and copies of a pipeline in a moment, where an export would take seconds."""

import shutil
from dataclasses import replace

from sdtriton.model_repository.configs import ensemble_config, write_ensemble
from sdtriton.model_repository.manifest_file import read_manifest, write_manifest
from sdtriton.model_repository.repository import replacing_pipeline


def export_like(source, repository, name="sd", versions_kept=None, files=None, **defaults):
    """Commits the `sd` of the repository `source` as export does, with other defaults. Returns its version."""
    manifest = read_manifest(source, "sd")
    manifest = replace(manifest, name=name, version=1, defaults=replace(manifest.defaults, **defaults))
    with replacing_pipeline(repository, name, versions_kept) as staging:
        for model in (source / "sd", *source.glob("sd_*")):
            shutil.copytree(model, staging / model.name.replace("sd", name, 1))
        for path, text in (files or {}).items():
            (staging / path).write_text(text)
        write_manifest(manifest, staging)
        write_ensemble(staging, ensemble_config(manifest, manifest.target))
    return read_manifest(repository, name).version
