"""Whether a request is taken, and where in the queue it goes."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ...client.errors import UnavailableError
from ...client.fields import DEFAULT_PRIORITY
from .queued_request import QueuedRequest, end_times, goes_before, seconds_to_end, usable_share
from .service_rate import ServiceRate

MAX_QUEUE = 2000
# A refused caller is expected back within this long after the time that it was told.
_RETURN_SECONDS = 15


class NewRequest(NamedTuple):
    work: float
    priority: int = DEFAULT_PRIORITY
    # Seconds from now.
    deadline: float = math.inf


class Admission(NamedTuple):
    position: int
    allowance: float
    forecast: float


@dataclass
class AdmissionController:
    """Short requests fit into a full queue first, so this remembers the longest that keeps being refused."""

    longest_work: float = 0
    longest_priority: int = DEFAULT_PRIORITY
    refused_since: float = 0
    expected_until: float = -1

    def decide(
        self, applicant: NewRequest, queue: list[QueuedRequest], now: float, max_wait: float, pace: ServiceRate
    ) -> Admission:
        """Raises UnavailableError to refuse."""
        work, priority, deadline = applicant
        if work > deadline:
            raise UnavailableError(
                f"this request takes about {work:.3g} s here, so it would end with its deadline passed; "
                "allow it longer, or ask for fewer steps or pixels"
            )
        if not queue:
            self._note_admitted(work)
            # One that is longer than max_wait in itself may still be made to wait that long for others.
            allowance = max_wait if work <= max_wait else work / usable_share(DEFAULT_PRIORITY) + max_wait
            return Admission(0, min(allowance, deadline), work)

        ahead = [0.0, *accumulate(ticket.work for ticket in queue)]
        longest_wait = usable_share(priority) * max_wait
        limit = min(deadline, longest_wait)
        position = _choose_position(applicant, queue, ahead, now, limit, pace.safe)
        excess = seconds_to_end(work, ahead[position], pace.safe) - limit
        if self._holds_room(applicant, now, max_wait):
            excess = max(excess, seconds_to_end(self.longest_work, ahead[-1] + work, pace.safe) - longest_wait)
        if excess <= 0 and len(queue) < MAX_QUEUE:
            self._note_admitted(work)
            return Admission(position, min(max_wait, deadline), seconds_to_end(work, ahead[position], pace.likely))

        wait = max(1, math.ceil(min(excess, pace.safe * ahead[-1]) * pace.likely / pace.safe))
        if deadline >= max_wait and work <= longest_wait:
            self._note_refused(applicant, now, math.ceil(now) + wait + _RETURN_SECONDS)
        bound = f"its deadline of {deadline:.3g} s" if deadline < longest_wait else f"{max_wait:g} s"
        raise UnavailableError(f"the server is too busy to end this request within {bound}; retry after {wait} s")

    def _holds_room(self, applicant: NewRequest, now: float, max_wait: float) -> bool:
        return (
            self.refused_since + max_wait < now < self.expected_until
            and applicant.priority >= self.longest_priority
            and not self._is_as_long(applicant.work)
        )

    def _is_as_long(self, work: float) -> bool:
        return work >= 0.8 * self.longest_work

    def _note_admitted(self, work: float) -> None:
        if self._is_as_long(work):
            self.expected_until = -1

    def _note_refused(self, applicant: NewRequest, now: float, expected_until: float) -> None:
        if now > self.expected_until or 0.8 * applicant.work > self.longest_work:
            self.longest_work, self.refused_since = 0, now
        if self._is_as_long(applicant.work):
            self.longest_work = max(self.longest_work, applicant.work)
            self.longest_priority, self.expected_until = applicant.priority, expected_until


def _choose_position(
    applicant: NewRequest, queue: list[QueuedRequest], ahead: list[float], now: float, limit: float, pace: float
) -> int:
    """It moves up from the back, but never past a request that it would make late. So nothing waits for ever."""
    work, priority, deadline = applicant
    ends = list(end_times(queue, now, pace))
    position = len(queue)
    while position:
        other = queue[position - 1]
        hurried = deadline == limit < seconds_to_end(work, ahead[position], pace) and priority <= other.priority
        if not (hurried or goes_before(priority, work, other)):
            break
        if ends[position - 1] + pace * work > other.latest_end(priority):
            break
        position -= 1
    return position
