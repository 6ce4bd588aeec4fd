"""Where NVIDIA's `nvidia-pytriton` wheel keeps Triton, and what its Python backend needs to find this Python."""

import os
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from ...client.errors import SdtritonError

_PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def triton_binary() -> Path:
    return _triton_folder() / "bin/tritonserver"


def link_backend(backends: Path) -> None:
    """The backend and the stub for this Python must share a folder. Copies would lose their libraries."""
    folder = _triton_folder()
    stub = folder / "python_backend_stubs" / _PYTHON_VERSION / "triton_python_backend_stub"
    if not stub.exists():
        raise SdtritonError(f"The embedded Triton can't run Python {_PYTHON_VERSION}; use Python 3.11 or 3.12")
    (backends / "python").mkdir(parents=True)
    for file in (stub, *(folder / "backends/python").glob("*.*")):
        (backends / "python" / file.name).symlink_to(file)


def environment() -> dict[str, str]:
    def first(variable: str, folder: object) -> str:
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))

    return {
        **os.environ,
        # The stub embeds Python, which finds its virtual environment through PATH.
        "PATH": first("PATH", Path(sys.executable).parent),
        "LD_LIBRARY_PATH": first("LD_LIBRARY_PATH", _libpython_folder()),
        "PYTHONDONTWRITEBYTECODE": "1",
        # The cores are the graphs'. A stage's own thread pools would only spin against them.
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }


def _triton_folder() -> Path:
    # Found, not imported: only its binaries are of use.
    package = find_spec("pytriton")
    assert package and package.origin
    return Path(package.origin).parent / "tritonserver"


def _libpython_folder() -> Path:
    library = f"libpython{_PYTHON_VERSION}.so.1.0"
    for folder in (Path(sysconfig.get_config_var("LIBDIR") or "/usr/lib"), Path(sys.base_prefix, "lib")):
        for candidate in (folder, folder / (sysconfig.get_config_var("MULTIARCH") or "")):
            if (candidate / library).exists():
                return candidate
    raise SdtritonError(
        f"Triton needs {library}, which this Python lacks; install it (Debian and Ubuntu: "
        f"`apt install libpython{_PYTHON_VERSION}`), or use a Python built with --enable-shared"
    )
