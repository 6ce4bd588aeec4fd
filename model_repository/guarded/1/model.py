"""Not exported: `ops serve` puts this around each model, whose own `model.py` is then `inner.py`.

A load that fails makes Triton's `load_model` read freed memory, which can crash the server that a reload must keep up.
So this always loads, and leaves the failure in a file for `ops serve`. It imports nothing that could fail.
"""

import runpy
import traceback
from pathlib import Path
from typing import Any


class TritonPythonModel:
    _inner: Any = None

    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(args["model_repository"])
        try:
            inner = runpy.run_path(str(folder / "1/inner.py"))["TritonPythonModel"]()
            inner.initialize(args)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            # Outside the model's folder, where Triton would take a new file for a change.
            report = folder.parent.with_name(f"{folder.name}.writing")
            report.write_text(f"{folder.name} failed with {type(error).__name__}: {error}", "utf-8", "replace")
            report.rename(report.with_suffix(".failed"))
        else:
            self._inner = inner

    def execute(self, requests: list[Any]) -> Any:
        return self._inner.execute(requests)

    def finalize(self) -> None:
        if self._inner:
            self._inner.finalize()
