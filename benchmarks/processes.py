"""A separate process, for work that needs its own threads or must give its memory back."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from sdtriton.export.quiet import silence_libraries


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), silence_libraries)
