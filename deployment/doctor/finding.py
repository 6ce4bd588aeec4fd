from dataclasses import dataclass
from typing import Literal

# `absent` is for what this machine can do without.
Status = Literal["ok", "absent", "warning", "problem"]


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Status
    found: str
    cure: str = ""

    @classmethod
    def from_message(cls, subject: str, status: Status, message: object) -> "Finding":
        """Our errors and warnings read "cause; cure"."""
        cause, _, cure = str(message).partition("; ")
        return cls(subject, status, cause, cure)
