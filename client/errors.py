import re


class SdtritonError(Exception):
    """The base of every error here. Its message is meant for the user."""


class InvalidRequestError(SdtritonError):
    """An input is wrong (HTTP 400, INVALID_ARGUMENT). Sending it again won't help."""


class PipelineNotFoundError(SdtritonError):
    """The server has no pipeline of that name."""


class UnavailableError(SdtritonError):
    """The server can't take the request now, or ended it early (HTTP 503, UNAVAILABLE)."""

    @property
    def retry_after(self) -> float | None:
        """The seconds that the server asked the caller to wait. None after a cancel or a passed deadline."""
        match = re.search(r"retry after (\d+) s", str(self))
        return float(match[1]) if match else None


class ServerConnectionError(SdtritonError):
    """The server could not be reached, hung up, or did not answer within the client's timeout."""


class AccessDeniedError(SdtritonError):
    """The server wants a key that it wasn't given, or doesn't answer to this host name (HTTP 401 or 403)."""


class ServerError(SdtritonError):
    """The server failed while working on a valid request."""


def without_row(error: Exception | str) -> str:
    """The message, for a request of one row, where its number says nothing."""
    return str(error).removeprefix("row 0: ")
