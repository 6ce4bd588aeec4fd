"""The errors of reading a repository."""

from pathlib import Path

from pydantic import ValidationError

from ..client.errors import FixableError


class RepositoryError(FixableError):
    """A model repository is missing, damaged or too new."""


class NewerFormatError(RepositoryError):
    """A later version of sdtriton wrote this file."""

    def __init__(self, path: Path, version: int, latest_known: int) -> None:
        super().__init__(
            f"{path} has format version {version}, and this sdtriton reads up to {latest_known}", fix="upgrade sdtriton"
        )


def describe_problem(error: Exception) -> str:
    """Says in one line what is wrong with a stored file. pydantic's own message takes several."""
    if not isinstance(error, ValidationError):
        return str(error)
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
