"""The sizes that a pipeline can generate, as far as its description tells."""

import math

Size = tuple[int, int]


def scale_to_limit(size: Size, max_size: list[int]) -> float:
    """Returns what to multiply a size's sides by, at most 1, for the pipeline to take it.

    A pipeline takes any size within the area of `max_size`, with sides up to twice its longer one.
    """
    return min(1, math.sqrt(math.prod(max_size) / math.prod(size)), 2 * max(max_size) / max(size))
