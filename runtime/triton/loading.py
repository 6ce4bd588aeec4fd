"""Tells `ops serve` that a model failed to load, without telling Triton.

A load that fails makes Triton's `load_model` read freed memory, which can crash the server that a reload must keep up.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from ..run_folder import RUN_FOLDER_VARIABLE, find_run_folder
from ..scheduling.controls import claim_load_failure
from ..scheduling.ledger import Ledger
from .responses import log_error


@contextmanager
def reporting_failure(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not report_failure(model, error):
            raise


def report_failure(model: str, error: Exception) -> bool:
    """False unless a reload is loading this model just now."""
    cause = f"{model} failed with {type(error).__name__}: {error}"
    if is_heard := RUN_FOLDER_VARIABLE in os.environ and claim_load_failure(Ledger(find_run_folder()), model, cause):
        log_error(error)
    return is_heard
