"""The Python client. The names in `__all__` are the package's whole public interface."""

from .async_client import AsyncClient
from .errors import (
    InvalidRequestError,
    PipelineNotFoundError,
    SdtritonError,
    ServerConnectionError,
    ServerError,
    UnavailableError,
)
from .result import Result
from .sync_client import Client

__all__ = [
    "AsyncClient",
    "Client",
    "InvalidRequestError",
    "PipelineNotFoundError",
    "Result",
    "SdtritonError",
    "ServerConnectionError",
    "ServerError",
    "UnavailableError",
]
