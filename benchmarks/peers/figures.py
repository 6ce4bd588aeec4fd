"""From answers to figures, and the file that lets a run be taken up again."""

import base64
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sdtriton.ops.options import tell
from sdtriton.ops.picture_files import write_over

from .traffic import Answer


class Results:
    """Each measurement is saved as it ends. One that the file already holds is not made again."""

    def __init__(self, path: Path, conditions: dict[str, Any], fresh: bool) -> None:
        self._path = path
        saved = json.loads(path.read_text()) if path.exists() and not fresh else {}
        self._values = saved if saved.get("conditions") == conditions else {"conditions": conditions}

    def measure(self, name: str, work: Callable[[], Any]) -> Any:
        if name in self._values:
            tell(f"Kept from the last run: {name}")
        else:
            tell(f"Measuring {name}")
            self._values[name] = work()
            write_over(self._path, json.dumps(self._values).encode())
        return self._values[name]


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
