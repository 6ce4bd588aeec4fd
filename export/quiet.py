import logging
import os
import warnings


def silence_libraries() -> None:
    """Call before importing them: their notices are for their own developers, and bury our progress."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    import diffusers
    import transformers

    diffusers.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()
