from ..client.errors import SdtritonError


class ExportError(SdtritonError):
    """The model can't be exported, or the repository can't be written."""
