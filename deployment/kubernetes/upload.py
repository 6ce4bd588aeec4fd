"""Sends a repository to the cluster's volume, through the export job's pod."""

import hashlib
import subprocess
import tarfile
from contextlib import suppress
from pathlib import Path

from ...client.errors import SdtritonError
from ...model_repository.manifest_file import MANIFEST_FILE
from ...model_repository.repository import open_repository
from ...ops.options import tell
from ...pipeline.spec.manifest import model_names
from .release import Release

# The last file in the archive. `tar` takes one that is cut off between two files for whole.
_END = "whole"
_UNPACK = (
    'set -eu; cd "$1"; rm -rf uploading; mkdir uploading; '
    f"tar -x --no-same-owner -C uploading; rm uploading/{_END}; mv -T uploading exported"
)
# Where the chart puts the folder in the job's command.
_FOLDER_ARGUMENT = 4


def fingerprint(repository: Path) -> str:
    """A manifest holds the checksums of its graphs, and its tuned defaults."""
    manifests = ((repository / each.name / MANIFEST_FILE).read_bytes() for each in open_repository(repository))
    return hashlib.sha256(b"".join(manifests)).hexdigest()


def upload(repository: Path, release: Release, job: str) -> None:
    tell(f"Waiting for the job {job}, which takes the repository")
    found = release.wait_for_job(job, "ready", "succeeded")
    if found["status"].get("succeeded"):
        return
    folder = found["spec"]["template"]["spec"]["containers"][0]["command"][_FOLDER_ARGUMENT]
    tell(f"Sending {repository}")
    command = release.kubectl("exec", "--stdin", f"job/{job}", "--", "sh", "-c", _UNPACK, "unpack", folder)
    with (
        suppress(BrokenPipeError),
        subprocess.Popen(command, stdin=subprocess.PIPE) as process,
        tarfile.open(fileobj=process.stdin, mode="w|", dereference=True) as archive,
    ):
        for manifest in open_repository(repository):
            for model in model_names(manifest.name, manifest.compiled_graphs):
                archive.add(repository / model, model)
        archive.addfile(tarfile.TarInfo(_END))
    # A job that finds its export already there ends under the upload.
    if process.wait() and not release.has_succeeded(job):
        raise SdtritonError("The upload failed, as it says above; run this again")
