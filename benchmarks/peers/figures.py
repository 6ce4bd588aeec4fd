"""From answers to figures."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from .traffic import Answer


def summarise(answers: list[Answer]) -> dict[str, Any]:
    served = [answer for answer in answers if answer.picture]
    seconds = max((answer.sent + answer.latency for answer in answers), default=1)
    return {
        "pictures_a_minute": 60 * len(served) / seconds,
        "p95": percentile([answer.latency for answer in served], 95),
        "served": len(served),
        "failed": len(answers) - len(served),
        "forecast_error": forecast_error(served),
    }


def percentile(values: list[float], share: float) -> float:
    return float(np.percentile(values, share)) if values else float("nan")


def forecast_error(answers: list[Answer]) -> float:
    """The median, as a share of the real time."""
    return percentile([abs(each.info["predicted_seconds"] / each.latency - 1) for each in answers if each.info], 50)


def difference(first: str, second: str) -> int:
    """The largest, of 255."""
    one, other = (np.asarray(Image.open(io.BytesIO(base64.b64decode(text))), dtype=int) for text in (first, second))
    return int(np.abs(one - other).max()) if one.shape == other.shape else 255
