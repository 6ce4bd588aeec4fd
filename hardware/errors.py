from ..client.errors import SdtritonError


class HardwareError(SdtritonError):
    """This machine can't build or run a pipeline on the hardware that it is meant for."""
