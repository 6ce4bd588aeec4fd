"""The stored jobs: adding, finding, ending and deleting them. `job_queue.py` hands them out to be run."""

import json
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, func, insert, select, tuple_, update

from .database import Database
from .deliveries import DeliveryTable
from .errors import AlreadyExistsError, StoreFullError
from .files import Files
from .job_record import UNFINISHED_STATES, EndState, JobRecord, NewJob
from .schema import jobs, space

# What a row and its indexes take, beside the request and the result.
_ROW_BYTES = 1024
_BATCH = 50
# Every submission runs these, and building a statement takes longer than running it.
_INSERT = insert(jobs).returning(jobs)
_SPACE_BY_OWNER = select(space.c.owner, space.c.size)


@dataclass(frozen=True)
class JobLimits:
    # How long a job may wait to be run, and how long it is kept once it has ended.
    keep_seconds: float = 7 * 24 * 3600
    max_bytes: float = 20 * 2**30


def lock_jobs(
    connection: Connection, *conditions: ColumnElement[bool], limit: int = _BATCH, wait: bool = True
) -> list[JobRecord]:
    """Reads jobs that nobody else can change until the transaction ends. Without `wait`, it passes over locked ones."""
    query = select(jobs).where(*conditions).limit(limit).with_for_update(skip_locked=not wait)
    return [JobRecord(**row) for row in connection.execute(query).mappings()]


class JobTable:
    """Every method that takes an `owner` sees only that key's jobs."""

    def __init__(self, database: Database, files: Files, deliveries: DeliveryTable, limits: JobLimits) -> None:
        self._database, self._files, self._deliveries = database, files, deliveries
        self.limits = limits

    def add(self, job: NewJob, is_shared: bool) -> JobRecord:
        """Returns once the job is on disk. `is_shared` says that other keys need room too.

        Raises AlreadyExistsError if the owner has a job with this id or idempotency key.
        """
        # The table's index would refuse it too, but only once its photos had been written.
        if job.photos and job.idempotency_key and self.find_by_idempotency_key(job.owner, job.idempotency_key):
            raise AlreadyExistsError("The store has a job with this idempotency key")
        photo_bytes = sum(map(len, job.photos.values()))
        size = _ROW_BYTES + len(json.dumps(job.request)) + photo_bytes + job.expected_picture_bytes
        self._require_room(job.owner, size, is_shared)
        self._files.storage.require_room(photo_bytes)
        self._files.add_for_job(job.photos)
        now, seconds = time.time(), self.limits.keep_seconds
        if job.deadline is not None:
            seconds = min(seconds, job.deadline)
        row = {name: value for name, value in vars(job).items() if name in jobs.c}
        row |= {"state": "queued", "created_at": now, "queued_at": now, "expires_at": now + seconds}
        row |= {"interruptions": 0, "size": size, "files": list(job.photos)}
        with self._database.writing() as connection:
            added = JobRecord(**connection.execute(_INSERT, row).mappings().one())
            self._files.keep(connection, job.photos)
            self._count_space(connection, job.owner, size)
        return added

    def find(self, owner: str, job_id: str) -> JobRecord | None:
        # No stored job has such an id, and PostgreSQL would refuse to compare it.
        if not job_id.isprintable():
            return None
        return self._find_one(jobs.c.owner == owner, jobs.c.job_id == job_id)

    def find_by_idempotency_key(self, owner: str, idempotency_key: str) -> JobRecord | None:
        return self._find_one(jobs.c.owner == owner, jobs.c.idempotency_key == idempotency_key)

    def page(self, owner: str, states: Collection[str], before: JobRecord | None, count: int) -> list[JobRecord]:
        """The newest jobs in any of these states, or with none, in any at all. They lack `request` and `result`."""
        query = select(*(column for column in jobs.c if column.name not in ("request", "result")))
        query = query.where(jobs.c.owner == owner).order_by(jobs.c.number.desc()).limit(count)
        if states:
            query = query.where(jobs.c.state.in_(states))
        if before:
            query = query.where(jobs.c.number < before.number)
        with self._database.reading() as connection:
            return [JobRecord(**row) for row in connection.execute(query).mappings()]

    def count_ahead(self, job: JobRecord) -> int:
        """How many of its owner's jobs for the same pipeline will be taken before it."""
        is_ahead = tuple_(jobs.c.priority, jobs.c.queued_at) < (job.priority, job.queued_at)
        same_queue = jobs.c.state == "queued", jobs.c.owner == job.owner, jobs.c.pipeline == job.pipeline
        with self._database.reading() as connection:
            return connection.execute(select(func.count()).where(*same_queue, is_ahead)).scalar_one()

    def cancel(self, job: JobRecord) -> JobRecord | None:
        """Returns the cancelled job, or None if it had ended."""
        with self._database.writing() as connection:
            for found in lock_jobs(connection, *_is_same(job), jobs.c.state.in_(UNFINISHED_STATES)):
                return self.end(connection, found, "cancelled")
        return None

    def cancel_all(self, owner: str) -> int:
        """Returns how many were cancelled. It works in short transactions, which hold up no other key."""
        count = 0
        while True:
            with self._database.writing() as connection:
                found = lock_jobs(connection, jobs.c.owner == owner, jobs.c.state.in_(UNFINISHED_STATES))
                for job in found:
                    self.end(connection, job, "cancelled")
            if not found:
                return count
            count += len(found)

    def delete(self, job: JobRecord) -> None:
        with self._database.writing() as connection:
            for found in lock_jobs(connection, *_is_same(job)):
                self._delete(connection, found)

    def expire(self) -> list[JobRecord]:
        """Takes some of the jobs whose time is up. It ends those that have not ended, and deletes the others.

        Returns them as they were before.
        """
        is_due = jobs.c.expires_at <= time.time()
        if not self._find_one(is_due):
            return []
        with self._database.writing() as connection:
            found = lock_jobs(connection, is_due, wait=False)
            # In one order, so that two gateways never wait for each other's rows of `space`.
            for job in sorted(found, key=lambda each: each.owner):
                if job.has_ended:
                    self._delete(connection, job)
                else:
                    self.end(connection, job, "expired")
        return found

    def end(
        self,
        connection: Connection,
        job: JobRecord,
        state: EndState,
        result: dict[str, Any] | None = None,
        pictures: Mapping[str, bytes] | None = None,
    ) -> JobRecord:
        """Ends a job that the transaction has locked. Its request and photos are deleted, and its webhook is due."""
        now, pictures = time.time(), pictures or {}
        size = _ROW_BYTES + len(json.dumps(result)) + sum(map(len, pictures.values()))
        changes: dict[str, Any] = {"state": state, "ended_at": now, "expires_at": now + self.limits.keep_seconds}
        changes |= {"size": size, "files": list(pictures), "request": None, "result": result}
        changes |= {"lease": None, "lease_until": None}
        connection.execute(update(jobs).where(jobs.c.number == job.number), changes)
        self._files.discard(connection, job.files)
        self._files.keep(connection, pictures)
        self._count_space(connection, job.owner, size - job.size)
        ended = replace(job, **changes)
        self._deliveries.add(connection, job.owner, f"job.{state}", ended.summary())
        return ended

    def _delete(self, connection: Connection, job: JobRecord) -> None:
        connection.execute(delete(jobs).where(jobs.c.number == job.number))
        self._files.discard(connection, job.files)
        self._count_space(connection, job.owner, -job.size)

    def _find_one(self, *conditions: ColumnElement[bool]) -> JobRecord | None:
        with self._database.reading() as connection:
            row = connection.execute(select(jobs).where(*conditions).limit(1)).mappings().first()
        return JobRecord(**row) if row else None

    def _require_room(self, owner: str, size: int, is_shared: bool) -> None:
        with self._database.reading() as connection:
            used = dict(connection.execute(_SPACE_BY_OWNER).all())
        free = self.limits.max_bytes - sum(used.values()) - size
        advice = "delete jobs that you have collected, or wait for them to expire"
        if free < 0:
            raise StoreFullError(f"The job store is full, at {self.limits.max_bytes / 2**30:g} GB; {advice}")
        # So however many keys fill their parts, some room is left for the next.
        if is_shared and used.get(owner, 0) + size > free:
            raise StoreFullError(f"This key's part of the job store is full; {advice}")

    def _count_space(self, connection: Connection, owner: str, size: int) -> None:
        self._database.add_to_row(connection, space, {"owner": owner}, {"size": size})


def _is_same(job: JobRecord) -> tuple[ColumnElement[bool], ...]:
    """SQLite gives the number of a deleted job to the next one, which may be another key's."""
    return jobs.c.number == job.number, jobs.c.request_id == job.request_id
