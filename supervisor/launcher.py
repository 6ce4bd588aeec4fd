"""The launcher is Triton's parent process: `python launcher.py RUN_FOLDER COMMAND...`.

When its standard input closes, it stops Triton and removes all that Triton leaves. The system closes that pipe
however `ops` ends, so this holds even if `ops` is killed outright.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

_GRACE_SECONDS = 8


def main(run_folder: Path, command: list[str]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A group of its own, which its Python processes join.
    triton = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    with suppress(KeyboardInterrupt):
        while triton.poll() is None and not select.select([sys.stdin], [], [], 0.2)[0]:
            pass
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    triton.terminate()
    with suppress(subprocess.TimeoutExpired):
        triton.wait(_GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(triton.pid, signal.SIGKILL)
    triton.wait()
    _wait_for_group(triton.pid)
    remove_leftovers(run_folder)
    if triton.returncode < 0:
        # As a shell reports a signal.
        return 128 - triton.returncode
    return triton.returncode


def remove_leftovers(run_folder: Path) -> None:
    """Removes the run folder, and the shared memory that a killed Triton leaves behind."""
    for region in Path("/dev/shm").glob(f"{run_folder.name}*"):
        region.unlink(missing_ok=True)
    shutil.rmtree(run_folder, ignore_errors=True)


def _wait_for_group(group: int) -> None:
    """The wait is bounded, because an orphan stays in its group until init reaps it, as a container's may not."""
    with suppress(ProcessLookupError):
        for _ in range(40):
            os.killpg(group, 0)
            time.sleep(0.05)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
