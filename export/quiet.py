"""Keeps the libraries' warnings and progress bars out of export's output."""

import logging
import os
import warnings


def silence_libraries() -> None:
    """Turns off the notices of diffusers, transformers and torch, which are for their developers and bury our progress.

    Call it before importing them.
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    import diffusers
    import transformers

    diffusers.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()
