"""The JSON of `ops doctor --json`. Users' programs read these keys, so none may change."""

from typing import TypedDict


class CheckJson(TypedDict):
    """The result of one check."""

    subject: str
    status: str
    found: str
    cure: str


class DoctorJson(TypedDict):
    """The results of all checks. `ok` is true if none found a problem."""

    ok: bool
    checks: list[CheckJson]
