"""Hooks that run the code which a test sends, as `extra`'s "before" and "after"."""

import os
import subprocess
import sys
import time
from pathlib import Path

from PIL import Image, ImageOps

from sdtriton.client import InvalidRequestError

_NAMES = {each.__name__.rpartition(".")[2]: each for each in (os, subprocess, sys, time, Path, Image, ImageOps)}


def wait_for(path):
    """Says that it has started, by writing its process id beside the file that it then waits for."""
    Path(f"{path}.{os.getpid()}.{time.monotonic_ns()}").touch()
    while not Path(path).exists():
        time.sleep(0.02)


def before(request):
    _run(request.extra.get("before", ""), request=request)


def after(request, result):
    _run(request.extra.get("after", ""), request=request, result=result)


def _run(code, **arguments):
    exec(code, {**_NAMES, "InvalidRequestError": InvalidRequestError, "wait_for": wait_for, **arguments})
