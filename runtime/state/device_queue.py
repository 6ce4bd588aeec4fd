"""One pipeline's view of its device's queue, which every pipeline on that device shares."""

import time
from collections.abc import Collection
from typing import NamedTuple

from ...client.errors import InvalidRequestError, UnavailableError
from ...client.fields import DEFAULT_MAX_WAIT
from ..monitoring.heartbeat import HANG_SECONDS
from ..scheduling.admission import Admission, AdmissionController, NewRequest
from ..scheduling.queued_request import QueuedRequest
from ..scheduling.service_rate import ServiceRate
from .database import SharedState

CANCELLED = "cancelled"
DEADLINE_PASSED = "deadline passed"
SHUTTING_DOWN = "the server is shutting down; retry after 5 s"
# Triton drops a request between two stages if its gRPC caller has gone, and tells no one.
# So a ticket that no stage has taken up stops counting, and much later is forgotten.
_LAPSES_AFTER = 3
_FORGOTTEN_AFTER = 600
_REMEMBERED_REQUESTS = 10_000
# A condition on `tickets`. It takes the time.
IS_LIVE = f"(handed_at IS NULL OR handed_at > ? - {_LAPSES_AFTER})"
# Likewise. The next stage may only have paused, so nothing is given up on before that would count as a hang.
MAY_BE_LIVE = f"(handed_at IS NULL OR handed_at > ? - {HANG_SECONDS})"


class StoppedError(UnavailableError):
    """An accepted request was ended early. The message is the reason."""


class Booking(NamedTuple):
    ticket: int
    place: int
    forecast: float


class Progress(NamedTuple):
    work: float
    # None until its first step.
    step: int | None
    steps: int


class DeviceQueue:
    def __init__(self, ledger: SharedState, device: str, pipeline: str, generation: str = "") -> None:
        self.ledger, self.device, self.pipeline, self._generation = ledger, device, pipeline, generation

    @property
    def max_wait(self) -> float:
        return self.ledger.fact("max_wait", DEFAULT_MAX_WAIT)

    @property
    def pace(self) -> ServiceRate:
        return ServiceRate(**self.ledger.fact(f"pace/{self.device}", {}))

    @property
    def why_closed(self) -> str | None:
        return self.ledger.fact("closed/") or self.ledger.fact(f"closed/{self.pipeline}")

    def tickets(self) -> list[QueuedRequest]:
        return self._select(f"stopped IS NULL AND {IS_LIVE} ORDER BY place", time.monotonic())

    def next_for_workers(self, count: int) -> list[QueuedRequest]:
        return self._select("stopped IS NULL AND stage = 'denoise' AND handed_at IS NULL ORDER BY place LIMIT ?", count)

    def backlog(self) -> tuple[int, float]:
        """In requests, and in seconds."""
        tickets = self.tickets()
        return len(tickets), self.pace.likely * sum(ticket.work for ticket in tickets)

    def is_alone(self) -> bool:
        return self._count_and_mean(time.monotonic())[0] <= 1

    def book(
        self, applicant: NewRequest, arrival: float, steps: int, job_ids: Collection[str], age: float = 0
    ) -> Booking:
        """Raises UnavailableError to refuse. The deadline counts from arrival. `age` is its time in a gateway."""
        with self.ledger.writing():
            now = time.monotonic()
            reason = self.why_closed
            if reason == SHUTTING_DOWN and arrival - age < self.ledger.fact("draining_since"):
                reason = None
            if reason:
                raise UnavailableError(reason)
            self._require_unused(job_ids, now)
            queue, pace, key = self.tickets(), self.pace, f"admissions/{self.device}"
            remembered = self.ledger.fact(key, {})
            admissions = AdmissionController(**remembered)
            left = applicant._replace(deadline=applicant.deadline - (now - arrival))
            try:
                admission = admissions.decide(left, queue, now, self.max_wait, pace)
            except UnavailableError as error:
                refusal: UnavailableError | None = error
            else:
                refusal = None
                self._advance_pace(pace, now)
                place = self._make_place(queue[admission.position :])
                ticket = self._insert(applicant, admission, place, arrival, steps, job_ids)
            # Any write makes the step loop read the queue again, which a flood of refusals must not.
            if vars(admissions) != remembered:
                self.ledger.set_fact(key, vars(admissions))
        if refusal:
            raise refusal
        return Booking(ticket, place, now - arrival + pace.correct(admission.forecast, admission.position))

    def take_up(self, ticket: int, stage: str) -> int:
        """Returns its place. Raises StoppedError if it was stopped on its way here."""
        with self.ledger.writing():
            self.ledger.write("UPDATE tickets SET stage = ?, handed_at = NULL WHERE id = ?", stage, ticket)
            rows = self.ledger.read(["place"], "tickets WHERE id = ?", ticket)
        if reason := self.stopped().get(ticket) if rows else CANCELLED:
            raise StoppedError(reason)
        return rows[0][0]

    def report(self, progress: dict[int, Progress], saved: float = 0) -> None:
        with self.ledger.writing():
            retired = 0.0
            for ticket, (work, step, steps) in progress.items():
                retired += self._work_of(ticket, otherwise=work) - work
                self.ledger.write(
                    "UPDATE tickets SET work = ?, step = ?, steps = ? WHERE id = ?", work, step, steps, ticket
                )
            self._advance_pace(self.pace, time.monotonic(), retired, saved)

    def hand_over(self, ticket: int, progress: Progress) -> None:
        with self.ledger.writing():
            self.report({ticket: progress})
            self.ledger.write("UPDATE tickets SET handed_at = ? WHERE id = ?", time.monotonic(), ticket)

    def end(self, ticket: int, outcome: str) -> None:
        with self.ledger.writing():
            now = time.monotonic()
            rows = self.ledger.read(["work", "forecast", "position", "arrival"], "tickets WHERE id = ?", ticket)
            if rows and outcome == "done":
                work, forecast, position, arrival = rows[0]
                pace = self.pace
                pace.learn_from(forecast, position, now - arrival)
                self._advance_pace(pace, now, work)
            else:
                self._advance_pace(self.pace, now)
            self.ledger.write("DELETE FROM tickets WHERE id = ? OR handed_at < ?", ticket, now - _FORGOTTEN_AFTER)
            self.ledger.write("UPDATE handles SET outcome = ? WHERE ticket = ?", outcome, ticket)
            self.ledger.write(
                "DELETE FROM handles WHERE ticket < ? AND ticket NOT IN (SELECT id FROM tickets)",
                ticket - _REMEMBERED_REQUESTS,
            )

    def stopped(self) -> dict[int, str]:
        """The tickets that must end now, and why."""
        rows = self.ledger.read(["id", "stopped"], "tickets WHERE stopped NOTNULL OR deadline < ?", time.monotonic())
        return {ticket: reason or DEADLINE_PASSED for ticket, reason in rows}

    def _select(self, condition: str, *values: object) -> list[QueuedRequest]:
        rows = self.ledger.read(
            QueuedRequest._fields, f"tickets WHERE device = ? AND {condition}", self.device, *values
        )
        return list(map(QueuedRequest._make, rows))

    def _work_of(self, ticket: int, otherwise: float) -> float:
        rows = self.ledger.read(["work"], "tickets WHERE id = ?", ticket)
        return rows[0][0] if rows else otherwise

    def _count_and_mean(self, now: float) -> list:
        rest = f"tickets WHERE device = ? AND {IS_LIVE}"
        return self.ledger.read(["count(*)", "ifnull(avg(total), 0)"], rest, self.device, now)[0]

    def _advance_pace(self, pace: ServiceRate, now: float, retired: float = 0, saved: float = 0) -> None:
        requests, mean_work = self._count_and_mean(now)
        pace.advance(now, requests, mean_work, retired, saved)
        self.ledger.set_fact(f"pace/{self.device}", vars(pace))

    def _require_unused(self, job_ids: Collection[str], now: float) -> None:
        rest = f"handles JOIN tickets ON id = ticket WHERE handles.pipeline = ? AND job_id = ? AND {IS_LIVE}"
        for job_id in job_ids:
            if self.ledger.read(["id"], rest, self.pipeline, job_id, now):
                raise InvalidRequestError(f"job_id {job_id!r} belongs to a request that has not ended; use another")

    def _make_place(self, behind: list[QueuedRequest]) -> int:
        if not behind:
            return self.ledger.read(["ifnull(max(place), 0) + 1"], "tickets WHERE device = ?", self.device)[0][0]
        before = behind[0].place
        self.ledger.write("UPDATE tickets SET place = place + 1 WHERE device = ? AND place >= ?", self.device, before)
        return before

    def _insert(
        self,
        applicant: NewRequest,
        admission: Admission,
        place: int,
        arrival: float,
        steps: int,
        job_ids: Collection[str],
    ) -> int:
        row = {
            "place": place,
            "priority": applicant.priority,
            "arrival": arrival,
            **admission._asdict(),
            "deadline": arrival + applicant.deadline if applicant.deadline < float("inf") else None,
            "total": applicant.work,
            "work": applicant.work,
            "device": self.device,
            "pipeline": self.pipeline,
            "generation": self._generation,
            "stage": "prepare",
            "steps": steps,
        }
        statement = f"INSERT INTO tickets ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
        ticket = self.ledger.write(statement, *row.values()).lastrowid
        assert ticket is not None
        for job_id in job_ids:
            self.ledger.write("REPLACE INTO handles VALUES (?, ?, ?, NULL)", self.pipeline, job_id, ticket)
        return ticket
