"""Finds a Triton that can run this Python: an installed one, or else the one in NVIDIA's `nvidia-pytriton` wheel."""

import os
import re
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ..client.errors import FixableError

_PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_STUB = "triton_python_backend_stub"
# Where NVIDIA's image has it.
_USUAL_BINARY = "/opt/tritonserver/bin/tritonserver"


@dataclass(frozen=True)
class Triton:
    """A Triton installation: the machine's own, or the embedded one from the wheel."""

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
        """Returns the folder of backends to start it with. For the embedded Triton, this makes one."""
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
        folder = Path(binary).absolute().parents[1]
        if not (folder / "backends").is_dir():
            # It is a link to the installation.
            folder = Path(binary).resolve().parents[1]
        python = _linked_library(folder / "backends/python" / _STUB, rb"libpython3\.\d+")
        if python == f"libpython{_PYTHON_VERSION}":
            return Triton(folder, embedded=False)
        fault = "is missing"
        if python:
            fault = f"runs Python {python.removeprefix('libpython')}, not {_PYTHON_VERSION}"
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
    """The environment that Triton is started in."""

    def prepend(variable: str, folder: object) -> str:
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))

    return {
        # Memory in huge pages is several times quicker to take, and the VAE takes gigabytes for each image.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        **os.environ,
        # The stub embeds Python, which finds its virtual environment through PATH.
        "PATH": prepend("PATH", Path(sys.executable).parent),
        "LD_LIBRARY_PATH": prepend("LD_LIBRARY_PATH", _libpython_folder()),
        # The graphs need all the cores. A stage's own thread pools would only spin and slow them down.
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }


def _embedded_stub(folder: Path) -> Path:
    return folder / "python_backend_stubs" / _PYTHON_VERSION / _STUB


def _linked_library(binary: Path, pattern: bytes) -> str:
    """Returns the name of a library that a binary links to, which it holds as plain text, or "" if it has none."""
    if binary.is_file() and (match := re.search(pattern, binary.read_bytes())):
        return match[0].decode()
    return ""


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
