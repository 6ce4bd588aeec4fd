"""Finds a Triton that can run this Python: an installed one, or else the one in NVIDIA's `nvidia-pytriton` wheel."""

import os
import re
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ..client.fixable_error import FixableError

_PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_STUB = "triton_python_backend_stub"
# Where NVIDIA's image has it.
_USUAL_BINARY = "/opt/tritonserver/bin/tritonserver"


@dataclass(frozen=True)
class Triton:
    # Holds bin/ and backends/.
    folder: Path
    embedded: bool
    # Why an installed one was not taken.
    note: str = ""

    @property
    def binary(self) -> Path:
        return self.folder / "bin/tritonserver"

    @property
    def description(self) -> str:
        return "the embedded Triton" if self.embedded else f"the Triton in {self.folder}"

    @property
    def backends(self) -> list[str]:
        return sorted(path.parent.name for path in self.folder.glob("backends/*/libtriton_*.so"))

    def backend_directory(self, run_folder: Path) -> Path:
        if not self.embedded:
            return self.folder / "backends"
        # The backend and the stub for this Python must share a folder. Copies would lose their libraries.
        python = run_folder / "backends/python"
        python.mkdir(parents=True)
        for file in (_embedded_stub(self.folder), *(self.folder / "backends/python").glob("*.*")):
            (python / file.name).symlink_to(file)
        return python.parent


def find_triton() -> Triton:
    _libpython_folder()
    note = ""
    if binary := shutil.which("tritonserver") or shutil.which(_USUAL_BINARY):
        beside_link = Path(binary).absolute().parents[1]
        folder = beside_link if (beside_link / "backends").is_dir() else Path(binary).resolve().parents[1]
        python = _linked_library(folder / "backends/python" / _STUB, rb"libpython3\.\d+")
        if python == f"libpython{_PYTHON_VERSION}":
            return Triton(folder, embedded=False)
        fault = f"runs Python {python.removeprefix('libpython')}, not {_PYTHON_VERSION}" if python else "is missing"
        note = f"{binary} is not used, since its Python backend {fault}"
    # Found, not imported: only its binaries are of use.
    package = find_spec("pytriton")
    if not package or not package.origin:
        raise FixableError("No Triton is installed", fix="in a clone, run `pip install '.[server]'`")
    folder = Path(package.origin).parent / "tritonserver"
    if not _embedded_stub(folder).exists():
        raise FixableError(f"The embedded Triton can't run Python {_PYTHON_VERSION}", fix="use Python 3.11 or 3.12")
    return Triton(folder, embedded=True, note=note)


def environment() -> dict[str, str]:
    def first(variable: str, folder: object) -> str:
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))

    return {
        # Memory in huge pages is several times quicker to take, and the VAE takes gigabytes for each picture.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        **os.environ,
        # The stub embeds Python, which finds its virtual environment through PATH.
        "PATH": first("PATH", Path(sys.executable).parent),
        "LD_LIBRARY_PATH": first("LD_LIBRARY_PATH", _libpython_folder()),
        # The cores are the graphs'. A stage's own thread pools would only spin against them.
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }


def _embedded_stub(folder: Path) -> Path:
    return folder / "python_backend_stubs" / _PYTHON_VERSION / _STUB


def _linked_library(binary: Path, pattern: bytes) -> str:
    """A binary holds the names of its libraries as plain text."""
    match = re.search(pattern, binary.read_bytes()) if binary.is_file() else None
    return match[0].decode() if match else ""


def _libpython_folder() -> Path:
    library = f"libpython{_PYTHON_VERSION}.so.1.0"
    for folder in (Path(sysconfig.get_config_var("LIBDIR") or "/usr/lib"), Path(sys.base_prefix, "lib")):
        for candidate in (folder, folder / (sysconfig.get_config_var("MULTIARCH") or "")):
            if (candidate / library).exists():
                return candidate
    raise FixableError(
        f"Triton needs {library}, which this Python lacks",
        fix="install it (Debian and Ubuntu: "
        f"`apt install libpython{_PYTHON_VERSION}`), or use a Python built with --enable-shared",
    )
