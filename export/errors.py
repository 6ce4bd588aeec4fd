"""Export's errors, and how a library's exception becomes one."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from ..client.errors import SdtritonError


class ExportError(SdtritonError):
    """The model can't be exported, or the repository can't be written."""


class GraphError(ExportError):
    """One graph can't be compiled, or fails its check. If PyTorch can run it instead, the export goes on."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}; {fix}")
        self.problem = problem


def unsupported_model_error(label: str, reason: str) -> ExportError:
    return ExportError(
        f"{label} can't be served: {reason}. Use a model of Stable Diffusion 1.x, 2.x, XL, 3 or 3.5, FLUX.1, "
        "FLUX.2 klein or Z-Image"
    )


@contextmanager
def as_export_error(repository: Path, task: str, fix: str) -> Iterator[None]:
    """Turns any other exception into an ExportError of one line: "Could not `task` (cause); `fix`".

    torch, transformers, TensorRT and the disk each have their own errors, so it catches them all.
    """
    try:
        yield
    except SdtritonError:
        raise
    except Exception as error:
        cause = short_cause(error)
        # numpy reports a full disk as "N requested and M written", with no errno.
        if isinstance(error, OSError) and (error.errno or "written" in cause):
            task, fix = f"write to {repository}", "check its disk's free space and permissions"
        raise ExportError(f"Could not {task} ({cause}); {fix}") from error


def as_build_error(repository: Path, name: str) -> AbstractContextManager[None]:
    """Does what `as_export_error` does, in the words for a build."""
    return as_export_error(repository, f"build {name}", "`ops doctor` looks for the cause")


def short_cause(error: Exception) -> str:
    """Returns the start of a library's error message, to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
