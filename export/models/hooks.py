"""Checks the file that `--hooks` names, by importing it as the server will."""

import tempfile
from pathlib import Path

from ...pipeline.hooks.errors import HookFailedError
from ...pipeline.hooks.process import HookProcess
from ...pipeline.spec.manifest import HOOKS_FILE
from ..errors import ExportError
from ..settings import HooksFile

_MAX_FILE_BYTES = 16 * 2**20


def read_hooks_file(path: Path, timeout: float, processes: int) -> HooksFile:
    """Raises ExportError unless the file can be imported, and defines a hook."""
    with path.open("rb") as file:
        source = file.read(_MAX_FILE_BYTES + 1)
    if len(source) > _MAX_FILE_BYTES:
        raise ExportError(f"--hooks takes a Python file of at most {_MAX_FILE_BYTES >> 20} MB, and {path} is larger")
    # Away from its own folder, so that a file which needs its neighbours fails now, and not when it is served.
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, HOOKS_FILE.name)
        copy.write_bytes(source)
        process = HookProcess(Path(folder))
        try:
            functions = process.import_file(source, copy)
        except HookFailedError as error:
            raise ExportError(f"{path} can't be used as hooks: {error}") from None
        finally:
            process.kill()
    return HooksFile(path.name, source, functions, timeout, processes)
