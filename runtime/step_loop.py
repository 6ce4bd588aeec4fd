"""The threads, one a device, that form the UNet's batches afresh at every step."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from .batches import Tensors, require_finite, run_together
from .policy import Policy
from .sampler import Sampler


class StepLoop:
    def __init__(
        self, unet: Callable[[Tensors], np.ndarray], capacity: Callable[[Sampler], int], devices: int = 1
    ) -> None:
        """Triton hands each call of `unet` to an instance that is free, so no thread is tied to a device."""
        self._unet = unet
        self._policy = Policy(capacity, devices)
        self._waiters: dict[Sampler, Future[None]] = {}
        # Guards the policy and the waiters.
        self._changed = threading.Condition()
        for _ in range(devices):
            threading.Thread(target=self._run, name="step-loop", daemon=True).start()

    def submit(self, sampler: Sampler) -> Future[None]:
        """The sampler joins at the next step. The future ends with its last."""
        waiter: Future[None] = Future()
        waiter.set_running_or_notify_cancel()
        with self._changed:
            self._waiters[sampler] = waiter
            self._policy.add(sampler)
            self._changed.notify_all()
        return waiter

    def _run(self) -> None:
        while True:
            with self._changed:
                batch = self._changed.wait_for(self._policy.take_batch)
            failures = self._step(batch)
            with self._changed:
                for sampler in batch:
                    self._policy.end_step(sampler, leaves=sampler in failures or sampler.done)
                    if sampler in failures:
                        self._waiters.pop(sampler).set_exception(failures[sampler])
                    elif sampler.done:
                        self._waiters.pop(sampler).set_result(None)
                self._changed.notify_all()

    def _step(self, batch: list[Sampler]) -> dict[Sampler, Exception]:
        calls, failures = {}, {}
        for sampler in batch:
            try:
                calls[sampler] = sampler.unet_inputs()
            except Exception as error:
                failures[sampler] = error
        try:
            outputs = run_together(self._unet, list(calls.values())) if calls else []
        except Exception as error:
            return failures | dict.fromkeys(calls, error)
        for sampler, output in zip(calls, outputs, strict=True):
            try:
                sampler.advance(require_finite("unet", output))
            except Exception as error:
                failures[sampler] = error
        return failures
