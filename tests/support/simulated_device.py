"""Admission, in front of a simulated device with a clock of its own."""

import math
from itertools import count

from sdtriton.client import UnavailableError
from sdtriton.runtime.scheduling.admission import AdmissionController
from sdtriton.runtime.scheduling.fair_share import FairShare
from sdtriton.runtime.scheduling.queued_request import NewRequest, QueuedRequest
from sdtriton.runtime.scheduling.service_rate import ServiceRate

MAX_WAIT = 60


class Device:
    """Works on the first request in its queue, `slowness` times slower than the predictions take it to be."""

    def __init__(self, slowness=1):
        self.slowness, self.now, self.queue, self.ended, self.evicted = slowness, 0, [], [], []
        self.admissions, self.rate, self.shares, self.ids = AdmissionController(), ServiceRate(), FairShare(), count()

    def offer(self, work, priority=5, deadline=math.inf, **caller):
        """The position that it gets, or the error."""
        request = NewRequest(work, priority, deadline, **caller)
        try:
            admission = self.admissions.decide(request, self.queue, self.now, MAX_WAIT, self.rate, self.shares)
        except UnavailableError as error:
            return error
        for evicted in admission.evicted:
            self.queue.remove(evicted)
            self.evicted.append((evicted, self.now - evicted.arrival))
        queued = QueuedRequest(
            next(self.ids), 0, admission.priority, self.now, admission.latency_budget, None, work, work
        )
        queued = queued._replace(key=request.key, weight=admission.weight, virtual_finish=admission.virtual_finish)
        self.queue.insert(admission.position, queued)
        return admission.position

    def run(self, seconds):
        until = self.now + seconds
        while self.queue and self.now < until:
            first = self.queue[0]
            work = min(first.remaining_work, (until - self.now) / self.slowness + 1e-9, 1)
            self.now += work * self.slowness
            self.rate.update(
                self.now, len(self.queue), sum(each.total_work for each in self.queue) / len(self.queue), work
            )
            self.queue[0] = first._replace(remaining_work=first.remaining_work - work, has_started=True)
            if work == first.remaining_work:
                self.ended.append((self.queue.pop(0), self.now - first.arrival))
        self.now = max(self.now, until)
        self.rate.update(self.now, 0, 0)
