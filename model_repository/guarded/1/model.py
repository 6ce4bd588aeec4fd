"""The wrapper that the supervisor puts around each model, whose own `model.py` is then `inner.py`. It is not exported.

It tells the supervisor, through files in the run folder, which process runs the model and whether its load failed.

A load that fails makes Triton's `load_model` read freed memory, which can crash the server that a reload must keep up.
So this always loads, and imports nothing that could fail. supervisor/model_wrapper.py reads the files.
"""

import json
import os
import runpy
import traceback
from pathlib import Path
from typing import Any

# Which of this process's own arguments name its region of shared memory, and the offset of Triton's flags there.
_REGION_ARGUMENT = 2
_OFFSET_ARGUMENT = 7


class TritonPythonModel:
    _inner: Any = None

    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(args["model_repository"])
        try:
            _report(folder, ".process", _describe_this_process())
            inner = runpy.run_path(str(folder / "1/inner.py"))["TritonPythonModel"]()
            inner.initialize(args)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            _report(folder, ".failed", f"{folder.name} failed with {type(error).__name__}: {error}")
        else:
            self._inner = inner

    def execute(self, requests: list[Any]) -> Any:
        return self._inner.execute(requests)

    def finalize(self) -> None:
        if self._inner:
            self._inner.finalize()


def _describe_this_process() -> str:
    # Triton's stub embeds Python, and leaves `sys.argv` empty.
    arguments = dict(enumerate(os.fsdecode(Path("/proc/self/cmdline").read_bytes()).split("\0")))
    region, offset = arguments.get(_REGION_ARGUMENT, ""), arguments.get(_OFFSET_ARGUMENT, "")
    return json.dumps({"pid": os.getpid(), "shared_memory_region": region, "control_offset": offset})


def _report(model_folder: Path, suffix: str, text: str) -> None:
    """Writes a file whole, and outside the model's folder, where Triton would take a new file for a change."""
    path = model_folder.parent.with_name(f"{model_folder.name}.writing")
    path.write_text(text, "utf-8", "replace")
    path.rename(path.with_suffix(suffix))
