"""Runs the server in its container, and ends as Docker's restart policy `on-failure:N` needs it to.

That policy gives up after N failures, so a server that can never start stops. But it counts every failure since the
container was started, and after a reboot it brings back only a container whose last exit status was not 0.
"""

import signal
import subprocess
import sys
import time
from collections.abc import Sequence

# For the processes of a killed server to end, and free its ports and its GPU memory.
_RESTART_SECONDS = 10
# As a shell reports it.
_SIGNAL_STATUS = 128


def keep_serving(command: Sequence[str], restart_seconds: float = _RESTART_SECONDS) -> int:
    """Runs the server, and restarts it if it had become ready. Returns the container's exit status, never 0."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while True:
            was_ready, status = _serve(command)
            if status < 0:
                print(f"Error: The server was ended by {signal.Signals(-status).name}", file=sys.stderr)
                status = _SIGNAL_STATUS - status
            if not was_ready:
                return status or 1
            print(f"The server ended with status {status}; starting it again", file=sys.stderr)
            time.sleep(restart_seconds)
    except KeyboardInterrupt:
        return _SIGNAL_STATUS + signal.SIGTERM


def _serve(command: Sequence[str]) -> tuple[bool, int]:
    """Returns whether the server was ever ready, and its exit status."""
    was_ready = False
    server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    assert server.stdout
    try:
        for line in server.stdout:
            was_ready = was_ready or line == "Ready.\n"
            print(line, end="", flush=True)
        return was_ready, server.wait()
    except KeyboardInterrupt:
        # It answers what it has accepted first.
        server.terminate()
        server.communicate()
        raise


if __name__ == "__main__":
    sys.exit(keep_serving(sys.argv[1:]))
