"""The file that lets a run be taken up again, and a figure beside its goal."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sdtriton.client.files.output_files import write_over
from sdtriton.ops.options import print_progress


class Results:
    """Each measurement is saved as it ends. One that the file already holds is not made again."""

    def __init__(self, path: Path, conditions: dict[str, Any], fresh: bool) -> None:
        self._path = path
        saved = json.loads(path.read_text()) if path.exists() and not fresh else {}
        self._values = saved if saved.get("conditions") == conditions else {"conditions": conditions}

    def measure(self, name: str, work: Callable[[], Any]) -> Any:
        if name in self._values:
            print_progress(f"Kept from the last run: {name}")
        else:
            print_progress(f"Measuring {name}")
            self._values[name] = work()
            write_over(self._path, json.dumps(self._values).encode())
        return self._values[name]


def line(name: str, figure: float, least: float = 0, most: float = 0) -> str:
    verdict = ""
    if least or most:
        is_met = figure >= least if least else figure <= most
        verdict = f"  goal: at {'least' if least else 'most'} {least or most:g}, {'met' if is_met else 'MISSED'}"
    return f"{name:<72}{figure:>9.3f}{verdict}"
