"""The result of one of the doctor's checks."""

from dataclasses import dataclass
from typing import Literal

from ...client.errors import FixableError
from .schemas import CheckJson

# `absent` is for something that is missing, and that this machine can do without.
Status = Literal["ok", "absent", "warning", "problem"]


@dataclass(frozen=True)
class CheckResult:
    """What a check found about its subject, and for a warning or a problem, how to fix it."""

    subject: str
    status: Status
    found: str
    fix: str = ""

    @classmethod
    def from_error(cls, subject: str, status: Status, error: FixableError) -> "CheckResult":
        return cls(subject, status, error.problem, error.fix)

    def to_json(self) -> CheckJson:
        return {"subject": self.subject, "status": self.status, "found": self.found, "cure": self.fix}
