from dataclasses import dataclass
from typing import Literal

from ...client.fixable_error import FixableError

# `absent` is for what this machine can do without.
Status = Literal["ok", "absent", "warning", "problem"]


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Status
    found: str
    cure: str = ""

    @classmethod
    def from_error(cls, subject: str, status: Status, error: FixableError) -> "Finding":
        return cls(subject, status, error.problem, error.fix)
