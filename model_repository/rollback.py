"""Makes a kept version of a pipeline the current one again, or removes a pipeline with all that belongs to it."""

from pathlib import Path
from typing import NamedTuple

from ..pipeline.spec.manifest import LORAS_FOLDER
from .commit import changing_repository, commit
from .errors import RepositoryError
from .history import History, current_number, read_history, write_history
from .repository import FINISHED_FOLDER, free_folder_for_current, no_such_pipeline, pipeline_names
from .stored_versions import (
    ROLLED_BACK_FILE,
    VERSIONS_FOLDER,
    StoredVersion,
    is_in_use,
    kept_folder,
    kept_numbers,
    kept_versions,
)


class Rollback(NamedTuple):
    """What a rollback did."""

    current: StoredVersion
    # The version that it left, which is kept. It is None if its manifest's folder was missing.
    left: int | None


def roll_back(repository: Path, name: str, number: int | None = None) -> Rollback:
    """Goes back to the version before the current one, or to the kept one with this number. It deletes nothing."""
    require_pipeline(repository, name)
    with changing_repository(repository) as staging:
        target = _choose_version(repository, name, number)
        keep_old_in, left = None, None
        if (repository / name).exists():
            keep_old_in = free_folder_for_current(repository, name)
            left = int(keep_old_in.name)
            if left > target.number:
                (staging / "old" / ROLLED_BACK_FILE).touch()
        commit(repository, name, target.folder, keep_old_in)
        for version in kept_versions(repository, name):
            if version.number > target.number:
                (version.folder / ROLLED_BACK_FILE).touch()
    return Rollback(StoredVersion(target.manifest, repository), left)


def remove_pipeline(repository: Path, name: str) -> None:
    """Deletes the pipeline, its kept versions and its LoRAs, unless a server is using any version of it."""
    require_pipeline(repository, name)
    with changing_repository(repository) as staging:
        if versions_in_use(repository, name):
            raise RepositoryError(
                f"A server that this command can't reach is serving {name}, so nothing was removed",
                fix=f"stop it, or run `ops deploy unload --name {name}` in its container or as its user",
            )
        # A later pipeline of this name goes on counting, so that a number never means two things.
        write_history(repository, name, History(last_version=read_history(repository, name).last_version))
        # These go first. If this is cut short, the pipeline is still there to be removed again.
        for folder in (VERSIONS_FOLDER, FINISHED_FOLDER, LORAS_FOLDER):
            if (repository / folder / name).exists():
                (repository / folder / name).rename(staging / Path(folder).name)
        (staging / "nothing").mkdir()
        commit(repository, name, staging / "nothing", keep_old_in=None)


def require_pipeline(repository: Path, name: str) -> None:
    """Raises unless the repository has the pipeline, however damaged. Someone else's model doesn't count."""
    if name not in pipeline_names(repository) and not kept_numbers(repository, name):
        raise no_such_pipeline(repository, name)


def versions_in_use(repository: Path, name: str) -> list[int]:
    """The numbers of the pipeline's versions that any server is using."""
    folders = {number: kept_folder(repository, name, number) for number in kept_numbers(repository, name)}
    folders[current_number(repository, name)] = repository
    return sorted(number for number, folder in folders.items() if is_in_use(folder, name))


def _choose_version(repository: Path, name: str, number: int | None) -> StoredVersion:
    current, kept = current_number(repository, name), kept_versions(repository, name)
    if number is None:
        older = [version for version in kept if version.number < current]
        # If nobody reloaded the latest exports, the way back is to what is being served, and not to one of those.
        choices = [version for version in older if is_in_use(version.folder, name)]
        choices += [version for version in older if not version.was_rolled_back]
        problem = f"{name} has no earlier version to go back to"
    else:
        choices = [version for version in kept if version.number == number]
        problem = f"{name} has no version {number} to go to"
    if choices:
        return choices[0]
    facts = [f"it is at version {current}"]
    if kept:
        facts.append(f"`--to` can choose {', '.join(str(version.number) for version in kept)}")
    for damaged in set(kept_numbers(repository, name)) - {version.number for version in kept}:
        facts.append(f"{kept_folder(repository, name, damaged)} is damaged")
    raise RepositoryError(f"{problem}: {', and '.join(facts)}")
