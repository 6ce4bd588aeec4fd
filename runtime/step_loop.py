"""The thread that owns the UNet's batch, and forms it afresh at every step."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from .batches import Tensors, run_together
from .manifest import Limits
from .policy import Policy
from .sampler import Sampler


class StepLoop:
    def __init__(self, unet: Callable[[Tensors], np.ndarray], limits: Limits) -> None:
        self._unet = unet
        self._policy: Policy[Sampler] = Policy(limits.max_batch, limits.max_call_area)
        self._arrivals: queue.SimpleQueue[tuple[Sampler, Future[None]]] = queue.SimpleQueue()
        self._waiters: dict[Sampler, Future[None]] = {}
        threading.Thread(target=self._run, name="step-loop", daemon=True).start()

    def submit(self, sampler: Sampler) -> Future[None]:
        """The sampler joins at the next step. The future ends with its last."""
        waiter: Future[None] = Future()
        waiter.set_running_or_notify_cancel()
        self._arrivals.put((sampler, waiter))
        return waiter

    def _run(self) -> None:
        while True:
            while not self._policy or not self._arrivals.empty():
                sampler, self._waiters[sampler] = self._arrivals.get()
                self._policy.add(sampler)
            self._step(self._policy.next_batch())

    def _step(self, batch: list[Sampler]) -> None:
        calls = {}
        for sampler in batch:
            try:
                calls[sampler] = sampler.unet_inputs()
            except Exception as error:
                self._dismiss(sampler).set_exception(error)
        try:
            outputs = run_together(self._unet, list(calls.values())) if calls else []
        except Exception as error:
            for sampler in calls:
                self._dismiss(sampler).set_exception(error)
            return
        for sampler, output in zip(calls, outputs, strict=True):
            try:
                sampler.advance(output)
            except Exception as error:
                self._dismiss(sampler).set_exception(error)
                continue
            if sampler.done:
                self._dismiss(sampler).set_result(None)

    def _dismiss(self, sampler: Sampler) -> Future[None]:
        self._policy.remove(sampler)
        return self._waiters.pop(sampler)
