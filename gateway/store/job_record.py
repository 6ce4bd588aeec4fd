"""A stored job, as the store gives it out."""

from dataclasses import dataclass, field
from typing import Any, Literal

EndState = Literal["done", "cancelled", "expired", "invalid", "failed"]
UNFINISHED_STATES = ("queued", "running")


@dataclass(frozen=True)
class NewJob:
    """What is needed to store a job. schema.py explains the fields that are columns."""

    owner: str
    job_id: str
    request_id: str
    pipeline: str
    priority: int
    image_count: int
    request: dict[str, Any] = field(repr=False)
    # The request's input images, by the names that it refers to them by.
    photos: dict[str, bytes] = field(repr=False)
    # Room is kept for its pictures from the start, so that every accepted job can end.
    expected_picture_bytes: int
    # In seconds from now.
    deadline: float | None = None
    idempotency_key: str | None = None
    fingerprint: str | None = None


@dataclass(frozen=True)
class JobRecord:
    """A row of the table `jobs`."""

    number: int
    owner: str
    job_id: str
    idempotency_key: str | None
    fingerprint: str | None
    request_id: str
    pipeline: str
    priority: int
    image_count: int
    state: str
    created_at: float
    queued_at: float
    ended_at: float | None
    expires_at: float
    interruptions: int
    lease: str | None
    lease_until: float | None
    size: int
    files: list[str]
    # gateway/jobs/formats.py writes and reads these two. A job that the store itself ended has no result.
    request: dict[str, Any] | None = field(default=None, repr=False)
    result: dict[str, Any] | None = field(default=None, repr=False)

    @property
    def has_ended(self) -> bool:
        return self.state not in UNFINISHED_STATES

    def summary(self) -> dict[str, Any]:
        """What callers and webhooks are told of it. Users' programs read these keys."""
        return {
            "job_id": self.job_id,
            "state": self.state if self.has_ended else "queued",
            "model": self.pipeline,
            "n": self.image_count,
            "request_id": self.request_id,
            "created_at": int(self.created_at),
            "ended_at": self.ended_at and int(self.ended_at),
            "expires_at": int(self.expires_at),
        }
