"""The options that say where jobs and keys are kept."""

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ...client.errors import SdtritonError
from ...client.reporting import Report
from ...deployment.requirements import require_server_extra
from ...pipeline.spec.manifest import STATE_FOLDER
from . import print_progress
from .inputs import Command

if TYPE_CHECKING:
    from ...gateway.store.store import Store, StoreLocation

_state_option = click.option(
    "--state",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    envvar="SDTRITON_STATE",
    show_envvar=True,
    help=f"The folder for jobs, pictures and keys. By default {STATE_FOLDER} in the repository.",
)
_database_option = click.option(
    "--database",
    metavar="URL",
    envvar="SDTRITON_DATABASE",
    show_envvar=True,
    help="PostgreSQL, for several gateways: postgresql://USER:PASSWORD@HOST/NAME.",
)


def database_options(command: Command) -> Command:
    """Adds --state and --database. The command needs --repository too."""
    return _state_option(_database_option(command))


def locate_store(
    repository: Path, state: Path | None, database: str | None, storage: str | None, report: Report
) -> "StoreLocation":
    from ...gateway.store.store import StoreLocation

    location = StoreLocation((state or repository / STATE_FOLDER).expanduser(), database, storage)
    if state or not location.uses_folder:
        return location
    return StoreLocation(_prepare_default_folder(repository, report), database, storage)


def has_store(repository: Path, state: Path | None) -> bool:
    from ...gateway.store.store import DATABASE_FILE

    return ((state or _default_folder(repository)).expanduser() / DATABASE_FILE).exists()


def open_records(repository: Path, state: Path | None, database: str | None, may_create: bool = False) -> "Store":
    """Opens the store for a command that needs none of its files."""
    require_server_extra()
    from ...gateway.store.store import Store, StoreLocation

    if database:
        return Store(StoreLocation(Path(), database), with_files=False)
    # A key in a store that no server reads would leave the server open, with nothing to show for it.
    has_place = bool(state) or repository.is_dir()
    if not (has_store(repository, state) or (may_create and has_place)):
        raise click.UsageError(
            f"There is no store in {state or repository / STATE_FOLDER}; give the server's --repository, --state or "
            "--database, or start the server once."
        )
    return Store(locate_store(repository, state, None, None, print_progress), with_files=False)


def _default_folder(repository: Path) -> Path:
    """It is in the user's own folder for state if the repository is read-only."""
    from ...gateway.store.store import HAS_KEYS_FILE

    folder = repository / STATE_FOLDER
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if os.access(nearest, os.W_OK):
        return folder
    if (folder / HAS_KEYS_FILE).exists():
        # Another store would have no keys, and so open the server to all.
        raise SdtritonError(f"{folder} holds API keys, and this user can't write to it; allow that, or pass --state")
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return home / "sdtriton" / hashlib.sha256(os.fsencode(repository.resolve())).hexdigest()[:16]


def _prepare_default_folder(repository: Path, report: Report) -> Path:
    from ...model_repository.data_folder import make_data_folder

    folder = _default_folder(repository)
    if folder != repository / STATE_FOLDER:
        report(f"{repository} is read-only, so jobs and keys are kept in {folder}; --state chooses another place")
    elif not folder.exists():
        make_data_folder(repository)
    return folder
