"""Keeps Triton from giving up on a Python model's process that has only paused.

Triton clears a flag in shared memory when it calls a model, and a thread of the model's process sets it again. If that
takes a second, as it can when the machine swaps, Triton fails the call and frees memory that the process then reads.
No option changes that second. So the supervisor sets the flag too, and judges for itself when a process has hung.

The flag is `IPCControlShm.stub_health` in Triton's python_backend. Its place is the same from 24.10 to 26.07.
"""

import os
import struct
from pathlib import Path

# A count of references, padded to 16 bytes; then the flag, and three more.
_LAYOUT = struct.Struct("I12x4B")
_FLAG_OFFSET = 16


class HealthFlag:
    """One model process's flag, in its region of shared memory."""

    def __init__(self, region_name: str, control_offset: str) -> None:
        """Raises ValueError if the memory is not as expected, and then nothing is ever written to it."""
        try:
            offset = int(control_offset)
            region = Path("/dev/shm", region_name.lstrip("/"))
            with region.open("rb") as file:
                references, *flags = _LAYOUT.unpack(os.pread(file.fileno(), _LAYOUT.size, offset))
            # Triton holds one, and the process may hold another.
            if references not in (1, 2) or max(flags) > 1:
                raise ValueError("the flag is not where it was")
            self._descriptor, self._offset = os.open(region, os.O_WRONLY), offset + _FLAG_OFFSET
        except (OSError, struct.error) as error:
            raise ValueError(error) from error

    def set(self) -> None:
        os.pwrite(self._descriptor, b"\1", self._offset)

    def close(self) -> None:
        os.close(self._descriptor)
