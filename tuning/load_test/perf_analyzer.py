"""Finds a perf_analyzer binary that runs on this machine, or downloads one."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ...client.errors import SdtritonError
from ...client.files.cache import cache_folder
from ...client.reporting import Report

# The first needs glibc 2.38. The second was the last tritonclient to hold the binary, and runs on 2.36.
_WHEELS = ("perf-analyzer==2.60.0", "tritonclient==2.51.0")
# The second wheel lacks these libraries. The embedded Triton's wheel has them, under names that match the patterns.
_BORROWED_LIBRARIES = {"libb64.so.0d": "libb64-*", "libcudart.so.12": "libcudart-*"}


class _UnusableError(Exception):
    """One binary or wheel is of no use here. The message says why."""


@dataclass(frozen=True)
class PerfAnalyzer:
    """A perf_analyzer binary."""

    path: Path
    version: str = ""

    def run(self, *arguments: str | Path, timeout: float | None = None) -> "subprocess.CompletedProcess[str]":
        """Runs it to the end. The result's `stdout` holds its standard error too."""
        with _environment_with_libraries() as environment:
            return subprocess.run(
                [self.path, *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                timeout=timeout,
            )


def find_perf_analyzer(named: Path | None, may_fetch: bool, report: Report) -> PerfAnalyzer:
    """Returns the binary that the user named, or else the first installed one that works, or else a downloaded one."""
    if sys.platform != "linux":
        raise SdtritonError("perf_analyzer runs only on Linux (on Windows, in WSL 2); run `ops bench` there")
    if named:
        try:
            return _check_binary(named.absolute())
        except _UnusableError as problem:
            raise SdtritonError(
                f"{named} does not run as perf_analyzer ({problem}); name another, or pass --fetch alone"
            ) from None
    cached = cache_folder() / "perf_analyzer"
    last_problem = "none is installed"
    for path in (shutil.which("perf_analyzer"), Path(sys.executable).with_name("perf_analyzer"), cached):
        if path and Path(path).exists():
            try:
                return _check_binary(Path(path))
            except _UnusableError as problem:
                last_problem = str(problem)
    if not may_fetch:
        raise SdtritonError(f"No perf_analyzer works here ({last_problem}); pass --fetch to download NVIDIA's")
    return _fetch_working_binary(cached, report)


def _check_binary(path: Path) -> PerfAnalyzer:
    """Returns the binary with its version. Raises _UnusableError if it doesn't run as perf_analyzer."""
    try:
        output = PerfAnalyzer(path).run("--version", timeout=30).stdout.strip()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _UnusableError(str(error)) from error
    if version := re.search(r"Perf Analyzer Version (\S+)", output):
        return PerfAnalyzer(path, version[1])
    if not output:
        raise _UnusableError("it says nothing")
    raise _UnusableError(output.splitlines()[-1][-200:])


def _fetch_working_binary(destination: Path, report: Report) -> PerfAnalyzer:
    last_problem = ""
    for requirement in _WHEELS:
        report(f"Fetching perf_analyzer from NVIDIA's wheel {requirement}")
        try:
            _fetch_binary(requirement, destination)
            return _check_binary(destination)
        except _UnusableError as problem:
            last_problem = str(problem)
    raise SdtritonError(
        f"No perf_analyzer could be fetched that runs on {' '.join(platform.libc_ver())} ({last_problem});\n"
        "run this where sdtriton[server] is installed, or name a binary with --perf-analyzer"
    )


def _fetch_binary(requirement: str, destination: Path) -> None:
    """Downloads a wheel, and keeps only its perf_analyzer. Nothing is installed."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=destination.parent) as folder,
        zipfile.ZipFile(_download_wheel(requirement, Path(folder))) as wheel,
    ):
        members = [name for name in wheel.namelist() if name.endswith("bin/perf_analyzer")]
        if not members:
            raise _UnusableError(f"{requirement} has none for {platform.machine()}")
        binary = Path(wheel.extract(members[0], folder))
        binary.chmod(0o755)
        binary.replace(destination)


def _download_wheel(requirement: str, folder: Path) -> Path:
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
    pip = subprocess.run([*command, requirement], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if pip.returncode:
        lines = [line for line in pip.stderr.splitlines() if line.strip() and not line.startswith("[notice]")]
        raise _UnusableError(lines[-1][:200] if lines else "pip failed")
    return next(folder.glob("*.whl"))


@contextmanager
def _environment_with_libraries() -> Iterator[dict[str, str]]:
    """Yields an environment whose library path ends in a folder of links to the borrowed libraries."""
    with tempfile.TemporaryDirectory(prefix="sdtriton-libraries-") as folder:
        for name, pattern in _BORROWED_LIBRARIES.items():
            if library := _find_embedded_triton_library(pattern):
                Path(folder, name).symlink_to(library)
        library_path = os.pathsep.join(filter(None, [os.getenv("LD_LIBRARY_PATH"), folder]))
        yield {**os.environ, "LD_LIBRARY_PATH": library_path}


def _find_embedded_triton_library(pattern: str) -> Path | None:
    package = find_spec("pytriton")
    if not package or not package.origin:
        return None
    libraries = Path(package.origin).parents[1] / "nvidia_pytriton.libs"
    return next(libraries.glob(pattern), None)
