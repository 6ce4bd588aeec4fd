"""The errors that sdtriton raises. Programs go by the class and the `reason`; the message is for people."""

from enum import Enum

# How long a caller is asked to wait while a server starts, restarts or shuts down.
RESTART_SECONDS = 5


class Reason(str, Enum):
    """Why a server was unavailable. The values are the reason codes that it sends, so none may be renamed."""

    # Admission control rejected it, since the queue is too long.
    OVERLOADED = "overloaded"
    STARTING = "starting"
    RESTARTING = "restarting"
    SHUTTING_DOWN = "shutting_down"
    # The pipeline is being unloaded, or has just been.
    UNLOADED = "unloaded"
    # It had been admitted, and then a process died or the GPU had a fault. It can be sent again.
    INTERRUPTED = "interrupted"
    CANCELLED = "cancelled"
    DEADLINE_PASSED = "deadline_passed"
    # The error came with no code, or with one that this version doesn't know.
    UNKNOWN = "unknown"

    @classmethod
    def _missing_(cls, value: object) -> "Reason":
        return cls.UNKNOWN


class SdtritonError(Exception):
    """The base of every error here. Its message is meant for the user."""

    reason = Reason.UNKNOWN


class InvalidRequestError(SdtritonError):
    """An input is wrong (HTTP 400, INVALID_ARGUMENT). Sending it again won't help."""


class PipelineNotFoundError(SdtritonError):
    """The server has no pipeline of that name."""


class UnavailableError(SdtritonError):
    """The server can't take the request now, or ended it early (HTTP 503, UNAVAILABLE)."""

    def __init__(self, message: str, reason: Reason = Reason.UNKNOWN, retry_after: float | None = None) -> None:
        """`retry_after` is the seconds that the caller should wait. It is None after a cancel or a passed deadline."""
        super().__init__(message)
        self.reason = reason
        self.retry_after = retry_after


class ServerConnectionError(SdtritonError):
    """The server could not be reached, hung up, or did not answer within the client's timeout."""


class AccessDeniedError(SdtritonError):
    """The key is missing, wrong or past one of its limits, or the server doesn't answer to this host name."""


class JobNotFoundError(SdtritonError):
    """The key has no stored job with that id. It may have expired."""


class ServerError(SdtritonError):
    """The server failed while working on a valid request."""


# Users' programs look for the words of the messages below, which the reference lists.


def retry_later_error(problem: str, reason: Reason, seconds: int = RESTART_SECONDS) -> UnavailableError:
    """The error for a request that the server has done no work on, and may take later."""
    return UnavailableError(f"{problem}; retry after {seconds} s", reason, seconds)


def interrupted_error(problem: str) -> UnavailableError:
    """The error for a request that the server lost after admitting it."""
    return UnavailableError(f"{problem}; send the request again", Reason.INTERRUPTED)


def cancelled_error() -> UnavailableError:
    return UnavailableError("cancelled", Reason.CANCELLED)


def deadline_passed_error() -> UnavailableError:
    return UnavailableError("deadline passed", Reason.DEADLINE_PASSED)


def without_row(error: Exception | str) -> str:
    """The message without its `row 0: `, which tells a user nothing when the request had only one row."""
    return str(error).removeprefix("row 0: ")


class FixableError(SdtritonError):
    """An error in how a machine or a repository is set up. `ops doctor` shows the problem and its fix apart."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem}; {fix}" if fix else problem)
        self.problem = problem
        self.fix = fix
