"""The base of the errors about how a machine or a repository is set up."""

from .errors import SdtritonError


class FixableError(SdtritonError):
    """An error that keeps the problem and its fix apart, so that `ops doctor` can show each in its own place."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem}; {fix}" if fix else problem)
        self.problem = problem
        self.fix = fix
