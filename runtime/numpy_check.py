import numpy as np

from ..client.errors import SdtritonError


def require_numpy_1() -> None:
    if not np.__version__.startswith("1."):
        raise SdtritonError(
            f"numpy {np.__version__} is installed, and under numpy 2 the embedded Triton silently corrupts tensors; "
            "run `pip install 'numpy<2'`"
        )
