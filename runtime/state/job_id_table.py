"""The table that finds a request by the `job_id` that its caller gave it, and remembers how the request ended."""

from typing import NamedTuple

from ...client.schemas import Outcome
from .database import Database

SCHEMA = """
CREATE TABLE IF NOT EXISTS job_ids (
    pipeline, key, job_id, request_id INTEGER, outcome, PRIMARY KEY (pipeline, key, job_id)
);
CREATE INDEX IF NOT EXISTS job_ids_by_request ON job_ids (request_id);
"""
_REMEMBERED_REQUESTS = 10_000


class KnownJob(NamedTuple):
    """The request that a job id belongs to."""

    request_id: int
    # None until the request has ended.
    outcome: Outcome | None


class JobIdTable:
    """Each API key has job ids of its own, on each pipeline."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, pipeline: str, key: str, job_id: str, request_id: int) -> None:
        self._database.write("REPLACE INTO job_ids VALUES (?, ?, ?, ?, NULL)", pipeline, key, job_id, request_id)

    def find(self, pipeline: str, key: str, job_id: str) -> KnownJob | None:
        query = "SELECT request_id, outcome FROM job_ids WHERE pipeline = ? AND key = ? AND job_id = ?"
        row = self._database.read_one(query, pipeline, key, job_id)
        return KnownJob(*row) if row else None

    def set_outcome(self, request_id: int, outcome: Outcome) -> None:
        """Records how a request ended, and forgets the ids of those that ended long before it."""
        self._database.write("UPDATE job_ids SET outcome = ? WHERE request_id = ?", outcome, request_id)
        self._database.write(
            "DELETE FROM job_ids WHERE request_id < ? AND request_id NOT IN (SELECT id FROM requests)",
            request_id - _REMEMBERED_REQUESTS,
        )
