"""The error for hardware that is missing or unsuitable."""

from ..client.fixable_error import FixableError


class HardwareError(FixableError):
    """This machine can't build or run a pipeline on the hardware that it is meant for."""
