"""The threads, one a lane, that form the UNet's batches afresh at every step."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from copy import deepcopy
from typing import TYPE_CHECKING

from ...pipeline.batches import OUTPUT, OUTPUT_AND_FEATURES, OutOfMemoryError, Tensors, require_finite, run_together
from ..scheduling.costs import Cost, Sample
from ..scheduling.policy import Lanes, Policy
from ..scheduling.tickets import Ticket

if TYPE_CHECKING:
    from ...pipeline.sampling.sampler import Sampler

# Takes the graph's name, its inputs, and the outputs that are wanted.
Unet = Callable[[str, Tensors, Sequence[str]], Tensors]

# Nothing wakes a lane when another pipeline's turn ends.
_POLL_SECONDS = 0.01


class Run:
    """One picture in the loop."""

    def __init__(self, sampler: "Sampler", ticket: int, capacity: int) -> None:
        self.sampler, self.ticket, self.capacity = sampler, ticket, capacity
        self.area, self.steps = sampler.area, sampler.steps_left
        self.look_ahead()
        self.ended: Future[None] = Future()
        self.ended.set_running_or_notify_cancel()
        self.has_started = False
        self.has_run_out_of_memory_alone = False
        # In the calls that it was part of, and the sum of their rows.
        self.seconds = 0.0
        self.rows_in_calls = 0

    @property
    def steps_left(self) -> int:
        return self.sampler.steps_left

    def look_ahead(self) -> None:
        """Only between calls, since the policy counts on these while one is in flight."""
        self.graph, self.rows = self.sampler.next_call
        self.batch_key = self.sampler.batch_key


class StepLoop:
    def __init__(
        self,
        unet: Unet,
        costs: dict[str, Cost],
        lanes: Lanes,
        read_queue: Callable[[], tuple[list[Ticket], float]],
    ) -> None:
        """`read_queue` gives the tickets and the pace. Triton hands each call to whichever device is free."""
        self._unet, self._costs, self._read_queue = unet, costs, read_queue
        self._policy: Policy[Run] = Policy(costs, lanes)
        self._saved_seconds = 0.0
        # Set it while other requests may be using the device.
        self.is_crowded = False
        # Guards the policy and the costs.
        self._changed = threading.Condition()
        for _ in range(max(lanes.devices, lanes.most)):
            threading.Thread(target=self._run, name="step-loop", daemon=True).start()

    def add(self, run: Run) -> None:
        with self._changed:
            self._policy.add(run)
            self._changed.notify()

    def remove(self, run: Run) -> None:
        with self._changed:
            self._policy.remove(run)

    def take_lessons(self) -> tuple[dict[str, Cost], float]:
        """The costs as learned so far, and the seconds that batches have saved since the last call."""
        with self._changed:
            saved, self._saved_seconds = self._saved_seconds, 0
            return deepcopy(self._costs), saved

    def _run(self) -> None:
        while True:
            batch = self._next_batch()
            start, crowded = time.monotonic(), self.is_crowded
            failures = _step(self._unet, batch)
            with self._changed:
                if failures:
                    failures = self._forgive_lack_of_memory(batch, failures)
                else:
                    self._note(batch, time.monotonic() - start, crowded or self.is_crowded)
                self._policy.end_call(batch)
                for run in batch:
                    if run in failures or not run.steps_left:
                        self._policy.remove(run)
                        run.ended.set_exception(failures[run]) if run in failures else run.ended.set_result(None)
                    else:
                        run.look_ahead()

    def _next_batch(self) -> list[Run]:
        with self._changed:
            while True:
                self._changed.wait_for(lambda: self._policy.has_waiting)
                queue, pace = self._read_queue()
                if batch := self._policy.take_batch(queue, time.monotonic(), pace):
                    break
                self._changed.wait(_POLL_SECONDS)
            for run in batch:
                run.has_started = True
            if self._policy.has_waiting:
                self._changed.notify()
            return batch

    def _forgive_lack_of_memory(self, batch: list[Run], failures: dict[Run, Exception]) -> dict[Run, Exception]:
        """A lone picture gets one more try too, since another call may have held the memory."""
        short = [run for run in failures if isinstance(failures[run], OutOfMemoryError)]
        if short:
            self._policy.shrink(batch, time.monotonic())
        for run in short:
            if not run.has_run_out_of_memory_alone:
                run.has_run_out_of_memory_alone = len(batch) == 1
                del failures[run]
        return failures

    def _note(self, batch: list[Run], seconds: float, crowded: bool) -> None:
        rows, area, cost = sum(run.rows for run in batch), batch[0].area, self._costs[batch[0].graph]
        if len(batch) > 1:
            apart = sum(cost.seconds(run.rows, area) for run in batch)
            self._saved_seconds += max(0, apart - cost.seconds(rows, area))
        cost.learn(Sample(rows, area, seconds), crowded)
        for run in batch:
            run.seconds += seconds
            run.rows_in_calls += rows
            run.has_run_out_of_memory_alone = False


def _step(unet: Unet, batch: list[Run]) -> dict[Run, Exception]:
    calls, failures = {}, {}
    for run in batch:
        try:
            calls[run] = run.sampler.unet_inputs()
        except Exception as error:
            failures[run] = error
    wanted = OUTPUT_AND_FEATURES if any(run.sampler.wants_features for run in calls) else OUTPUT
    try:
        outputs = run_together(lambda inputs: unet(batch[0].graph, inputs, wanted), [*calls.values()]) if calls else []
    except Exception as error:
        return failures | dict.fromkeys(calls, error)
    for run, output in zip(calls, outputs, strict=True):
        try:
            require_finite("unet", output["output"])
            run.sampler.advance(output)
        except Exception as error:
            failures[run] = error
    return failures
