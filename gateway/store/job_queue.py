"""Hands stored jobs out to gateways, each under a lease.

A gateway renews its leases while it runs their jobs. If it dies they lapse, and the jobs are queued again. Only the
holder of a job's current lease can give it a result, so however often a job is run, it gets exactly one.
"""

import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, select, update

from .database import Database
from .files import Files
from .job_record import EndState, JobRecord
from .jobs import JobTable, lock_jobs
from .schema import jobs, space, stores
from .usage import Account, Amount, UsageTable, today

LEASE_SECONDS = 15
# A job fails once this many processes have died while they had it, since it may be what kills them.
MAX_TRIES = 3


class NextJob(NamedTuple):
    """The first of one owner's queued jobs. These sort in the order that jobs are taken."""

    priority: int
    queued_at: float
    number: int
    interruptions: int


class JobQueue:
    """Any number of gateways may use it at once."""

    def __init__(self, database: Database, job_table: JobTable, files: Files, usage: UsageTable) -> None:
        self._database, self._jobs, self._files, self._usage = database, job_table, files, usage

    def has_queued(self) -> bool:
        with self._database.reading() as connection:
            return connection.scalar(select(jobs.c.number).where(jobs.c.state == "queued").limit(1)) is not None

    def next_by_owner(self, pipelines: Collection[str]) -> dict[str, NextJob]:
        """Returns each owner's first queued job for any of these pipelines."""
        first_jobs: dict[str, NextJob] = {}
        is_queued = jobs.c.state == "queued"
        has_queued = select(jobs.c.number).where(is_queued, jobs.c.owner == space.c.owner).exists()
        queued = select(*(jobs.c[name] for name in NextJob._fields)).where(is_queued)
        first = queued.order_by(jobs.c.priority, jobs.c.queued_at).limit(1)
        with self._database.reading() as connection:
            for owner in connection.scalars(select(space.c.owner).where(has_queued)).all():
                # One query for each, which the index answers at once however many jobs there are.
                queries = (first.where(jobs.c.owner == owner, jobs.c.pipeline == each) for each in pipelines)
                if found := [NextJob(*row) for query in queries for row in connection.execute(query)]:
                    first_jobs[owner] = min(found)
        return first_jobs

    def claim(self, wanted: NextJob) -> JobRecord | None:
        """Returns the job with a new lease, or None if another gateway was quicker, or it must wait.

        A job's last try runs with no other stored job on any gateway, so that it can't fail for another's fault.
        """
        lease = {"state": "running", "lease": secrets.token_hex(16), "lease_until": time.time() + LEASE_SECONDS}
        is_unchanged = [jobs.c[name] == value for name, value in wanted._asdict().items()]
        claim = update(jobs).where(*is_unchanged, jobs.c.state == "queued").values(lease).returning(jobs)
        in_the_way = select(jobs.c.number).where(jobs.c.state == "running")
        if wanted.interruptions < MAX_TRIES - 1:
            in_the_way = in_the_way.where(jobs.c.interruptions >= MAX_TRIES - 1)
        with self._database.writing() as connection:
            # Locking the store's one row makes the gateways claim in turn.
            connection.execute(select(stores).with_for_update()).all()
            if connection.scalar(in_the_way.limit(1)) is not None:
                return None
            row = connection.execute(claim).mappings().first()
        return JobRecord(**row) if row else None

    def renew(self, leases: Collection[str]) -> set[str]:
        """Returns the leases that still hold. The others' jobs were cancelled, or have gone to another gateway."""
        renewal = update(jobs).where(jobs.c.state == "running", jobs.c.lease.in_(leases))
        with self._database.writing() as connection:
            return set(
                connection.scalars(renewal.values(lease_until=time.time() + LEASE_SECONDS).returning(jobs.c.lease))
            )

    def finish(
        self, job: JobRecord, key_name: str, state: EndState, result: dict[str, Any], pictures: Mapping[str, bytes]
    ) -> bool:
        """Stores the job's result, and counts its pictures. Returns False if the lease no longer holds."""
        with self._database.writing() as connection:
            # An earlier call that seemed to fail may have succeeded, and these files would then be the job's already.
            if not lock_jobs(connection, *_holds_lease(job)):
                return False
        self._files.add_for_job(pictures)
        with self._database.writing() as connection:
            for found in lock_jobs(connection, *_holds_lease(job)):
                self._jobs.end(connection, found, state, result, pictures)
                if pictures:
                    account = Account(today().isoformat(), key_name, job.pipeline)
                    self._usage.add_within(connection, account, Amount(pictures=len(pictures)))
                return True
        return False

    def release(self, job: JobRecord) -> None:
        """Puts the job back in its place, as if it had never been taken."""
        with self._database.writing() as connection:
            connection.execute(update(jobs).where(*_holds_lease(job)).values(state="queued", lease=None))

    def interrupt(self, job: JobRecord) -> JobRecord | None:
        """Counts a try that a death cut short. Returns the job as it now is, or None if the lease no longer holds."""
        with self._database.writing() as connection:
            for found in lock_jobs(connection, *_holds_lease(job)):
                return self._interrupt(connection, found)
        return None

    def recover(self) -> list[JobRecord]:
        """Does as `interrupt` for the jobs whose leases have lapsed, and returns them."""
        has_lapsed = jobs.c.state == "running", jobs.c.lease_until < time.time()
        with self._database.reading() as connection:
            if not connection.scalar(select(jobs.c.number).where(*has_lapsed).limit(1)):
                return []
        with self._database.writing() as connection:
            return [self._interrupt(connection, job) for job in lock_jobs(connection, *has_lapsed, wait=False)]

    def _interrupt(self, connection: Connection, job: JobRecord) -> JobRecord:
        changes: dict[str, Any] = {"state": "queued", "lease": None, "interruptions": job.interruptions + 1}
        if changes["interruptions"] == MAX_TRIES - 1:
            # Its last try comes after the other jobs. Being first after each restart, it could be lost to a bad hour.
            changes["queued_at"] = time.time()
        connection.execute(update(jobs).where(jobs.c.number == job.number), changes)
        job = replace(job, **changes)
        if job.interruptions >= MAX_TRIES:
            return self._jobs.end(connection, job, "failed")
        return job


def _holds_lease(job: JobRecord) -> tuple[ColumnElement[bool], ...]:
    return jobs.c.number == job.number, jobs.c.lease == job.lease
