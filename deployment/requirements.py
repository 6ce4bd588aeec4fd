"""Checks that a command has what it needs beyond the plain client, so that it can say what to install."""

import sys
from importlib.util import find_spec

from ..client.errors import FixableError

_SERVER_MODULES = (
    "torch",
    "diffusers",
    "transformers",
    "onnxscript",
    "onnxruntime",
    "pillow_heif",
    "psutil",
    "pytriton",
    "openvino",
    "fastapi",
    "sqlalchemy",
)


def require_linux() -> None:
    if sys.platform != "linux":
        raise FixableError("Export and serving need Linux (on Windows, WSL 2)", fix="only the client runs here")


def require_server_extra() -> None:
    """Raises FixableError unless the `server` or `cuda` extra is installed. It imports none of their libraries."""
    require_linux()
    if missing := [module for module in _SERVER_MODULES if not find_spec(module)]:
        raise FixableError(
            f"Exporting and serving need {missing[0]}, which the plain client leaves out",
            fix="in a clone, run `pip install '.[server]'`, or '.[cuda]' for a GPU, under Python 3.11 or 3.12",
        )
