"""The error for hardware that is missing or unsuitable."""

from ..client.errors import FixableError


class HardwareError(FixableError):
    """This machine can't build or run a pipeline on the hardware that it is meant for."""
