"""The ways in which a hook goes wrong."""

from collections.abc import Collection

from ...client.errors import ServerError
from ...client.fields import suggest_name


class MisuseError(Exception):
    """A hook broke one of the rules for hooks. The message is ours, so the caller may read it."""


class UnknownAttributeError(MisuseError, AttributeError):
    """It is an AttributeError too, so that `hasattr` works."""

    def __init__(self, owner: str, name: str, known: Collection[str]) -> None:
        hint = f"it has {', '.join(known)}"
        if meant := suggest_name(name, known):
            hint = f"did you mean {meant}?"
        super().__init__(f"{owner} has no attribute {name[:40]}; {hint}")


class HookFailedError(ServerError):
    """A hook raised, hung or crashed. The message is for the caller, and `details` only for the server's log."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details
