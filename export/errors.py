from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from ..client.errors import SdtritonError


class ExportError(SdtritonError):
    """The model can't be exported, or the repository can't be written."""


class GraphError(ExportError):
    """One graph can't be compiled, or misses its check. Where PyTorch can run it instead, the export goes on."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}; {fix}")
        self.problem = problem


@contextmanager
def as_export_error(repository: Path, task: str, fix: str) -> Iterator[None]:
    """torch, transformers, TensorRT and the disk each have their own errors. This makes a line of any of them."""
    try:
        yield
    except SdtritonError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        # numpy reports a full disk as "N requested and M written", with no errno.
        if isinstance(error, OSError) and (error.errno or "written" in cause):
            task, fix = f"write to {repository}", "check its disk's free space and permissions"
        raise ExportError(f"Could not {task} ({cause}); {fix}") from error


def as_build_error(repository: Path, name: str) -> AbstractContextManager[None]:
    return as_export_error(repository, f"build {name}", "`ops doctor` looks for the cause")
