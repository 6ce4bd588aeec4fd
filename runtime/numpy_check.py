"""Guards against numpy 2, with which the embedded Triton returns wrong tensors and no error."""

import numpy as np

from ..client.errors import FixableError


def require_numpy_1() -> None:
    if not np.__version__.startswith("1."):
        raise FixableError(
            f"numpy {np.__version__} is installed, and under numpy 2 the embedded Triton silently corrupts tensors",
            fix="run `pip install 'numpy<2'`",
        )
