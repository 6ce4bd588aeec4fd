"""Sends a repository to the cluster's volume, through the export job's pod."""

import subprocess
import tarfile
from contextlib import suppress
from pathlib import Path

from ...client.errors import SdtritonError
from ...model_repository.repository import open_repository
from ...pipeline.spec.manifest import model_names
from .release import Release

# The archive ends with an empty file of this name, since `tar` doesn't notice a cut that falls between two files.
_END_MARKER = "whole"
_UNPACK_SCRIPT = (
    'set -eu; cd "$1"; rm -rf uploading; mkdir uploading; '
    f"tar -x --no-same-owner -C uploading; rm uploading/{_END_MARKER}; mv -T uploading exported"
)
# The chart puts the destination folder at this index of the job's command.
_FOLDER_ARGUMENT = 4


def upload(repository: Path, release: Release, job_name: str) -> None:
    """Streams the repository into the job's pod as a tar archive, unless the volume already holds this export."""
    from ...pipeline.loras.files import LoraFolder

    release.report(f"Waiting for the job {job_name}, which takes the repository")
    job = release.wait_for_job(job_name, "ready", "succeeded")
    if job["status"].get("succeeded"):
        return
    folder = job["spec"]["template"]["spec"]["containers"][0]["command"][_FOLDER_ARGUMENT]
    release.report(f"Sending {repository}")
    unpack = ["sh", "-c", _UNPACK_SCRIPT, "unpack", folder]
    command = release.kubectl_command("exec", "--stdin", f"job/{job_name}", "--", *unpack)
    with (
        suppress(BrokenPipeError),
        subprocess.Popen(command, stdin=subprocess.PIPE) as process,
        tarfile.open(fileobj=process.stdin, mode="w|", dereference=True) as archive,
    ):
        for manifest in open_repository(repository):
            for model in model_names(manifest.name, manifest.compiled_graphs):
                archive.add(repository / model, model)
            loras = LoraFolder(repository, manifest.name)
            for file in map(loras.file_of, loras.names()):
                archive.add(file, file.relative_to(repository))
        archive.addfile(tarfile.TarInfo(_END_MARKER))
    # A job that finds its export already on the volume ends during the upload, and that is no failure.
    if process.wait() and not release.has_succeeded(job_name):
        raise SdtritonError("The upload failed, as it says above; run this again")
