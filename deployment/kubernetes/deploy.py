"""Deploys to a cluster: installs the chart, uploads the repository, and waits for the replicas."""

from pathlib import Path

from .release import Release, Revision, UnwritableVolumeError
from .upload import upload
from .values import ChartValues


def deploy(release: Release, values: ChartValues, to_upload: Path | None, wait: bool) -> str:
    """Installs or upgrades the release, and returns the chart's notes for the user.

    `to_upload` is the repository, or None if the cluster exports a model itself.
    """
    revision = release.install(values)
    try:
        _upload_and_wait(release, revision, to_upload, wait)
    except UnwritableVolumeError:
        # Only the chart's own volume may change owner. A claim of the user's may be a share that others write to.
        if not revision.has_own_volume:
            raise
        release.report(
            "The volume's driver doesn't apply fsGroup, so a container will run as root to give it to user 1000"
        )
        retry = release.install({**values, "models": {"takeOwnership": True}})
        _upload_and_wait(release, retry, to_upload, wait)
    return revision.notes


def _upload_and_wait(release: Release, revision: Revision, to_upload: Path | None, wait: bool) -> None:
    if to_upload:
        upload(to_upload, release, revision.export_job)
    if wait:
        release.wait_until_ready(revision.jobs)
