"""The Python client. The names in `__all__` are the package's whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import (
    AccessDeniedError,
    InvalidRequestError,
    JobNotFoundError,
    PipelineNotFoundError,
    Reason,
    SdtritonError,
    ServerConnectionError,
    ServerError,
    UnavailableError,
)
from .result import Preview, Result

# They need tritonclient. `pipeline` takes its errors and fields from this package, and must run without that.
_IMPORTED_ON_USE = {"AsyncClient": ".async_client", "Client": ".sync_client"}

if TYPE_CHECKING:
    from .async_client import AsyncClient
    from .sync_client import Client
else:

    def __getattr__(name: str) -> type:
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_IMPORTED_ON_USE[name], __name__), name)


__all__ = [
    "AccessDeniedError",
    "AsyncClient",
    "Client",
    "InvalidRequestError",
    "JobNotFoundError",
    "PipelineNotFoundError",
    "Preview",
    "Reason",
    "Result",
    "SdtritonError",
    "ServerConnectionError",
    "ServerError",
    "UnavailableError",
]
