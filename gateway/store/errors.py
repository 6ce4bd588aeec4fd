"""The ways in which the store refuses a change, or fails."""

from ...client.errors import InvalidRequestError, SdtritonError


class StoreError(SdtritonError):
    """The database or the storage failed. The message is for the operator."""


class DiskFullError(StoreError):
    """There is no room on the disk under the database or the storage."""


class StoreFullError(SdtritonError):
    """A new job would take the store, or its key's part of it, past the cap. The message is for the caller."""


class AlreadyExistsError(InvalidRequestError):
    """Another record has the same name or id."""
