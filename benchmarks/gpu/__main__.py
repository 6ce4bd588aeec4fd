"""Checks the worker's pictures against diffusers on this machine's GPU, and times it beside diffusers in fp16."""

import argparse
import signal
import subprocess
import sys
from importlib.util import find_spec

from .budget import Budget, Row
from .figures import Figure, Report

# Those with a goal come first. The seconds are guesses at what a quick machine needs.
_ROWS = (
    Row("demo", least_seconds=10, largest_share=0.2),
    Row("sd15", least_seconds=30, largest_share=0.35),
    Row("sd15-compiled", least_seconds=30, largest_share=0.45),
    Row("sdxl", least_seconds=30, largest_share=0.35),
    Row("sd35", least_seconds=30, largest_share=0.2),
    Row("klein", least_seconds=30, largest_share=0.2),
    Row("z-image", least_seconds=30, largest_share=0.2),
    Row("flux1", least_seconds=60, largest_share=0.3),
    Row("sdxl-compiled", least_seconds=30, largest_share=0.25),
    Row("photos-compiled", least_seconds=30, largest_share=0.25),
    Row("demo-tensorrt", least_seconds=30, largest_share=0.5),
    Row("sd15-tensorrt", least_seconds=30, largest_share=1),
)
_EXPORTER = ("onnx", "onnxscript", "onnxruntime", "accelerate")
# In a process of its own, so that this one holds none of the GPU.
_DESCRIBE_GPU = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"PyTorch {torch.__version__} finds no GPU here. FLAGS=--rehearse runs on the CPU, with tiny models")
gpu = torch.cuda.get_device_properties(0)
print(f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB, PyTorch {torch.__version__}")
"""


def main() -> int:
    flags = _parse_flags()
    # So that a row's processes are ended too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    budget, report, has_failed = Budget(60 * flags.minutes), Report(), False
    if missing := _missing("torch", "diffusers", "transformers", "cachetools"):
        sys.exit(f"{sys.executable} lacks {missing}; install that, or pass PYTHON=/path/to/python")
    if flags.rehearse:
        _show("A rehearsal on the CPU with tiny models, whose times mean nothing")
    elif subprocess.run([sys.executable, "-c", _DESCRIBE_GPU]).returncode:
        return 1

    rows = []
    for row in _ROWS:
        if flags.only and row.name not in flags.only:
            continue
        if row.name.endswith("tensorrt") and (missing := _missing_for_tensorrt(flags.rehearse)):
            _show(f"[{row.name}] SKIPPED, for lack of {missing}")
        else:
            rows.append(row)
    for row in rows:
        command = [sys.executable, "-m", f"{__package__}.rows", row.name, flags.folder]
        if flags.rehearse:
            command.append("--rehearse")
        for news in budget.run(row, command, is_last=row is rows[-1]):
            if isinstance(news, Figure):
                _show(*report.lines_for(news))
            else:
                _show(f"[{row.name}] {news.news}")
                has_failed |= news.has_failed
    return int(has_failed or report.has_wrong_pictures)


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make bench-gpu FLAGS=", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[row.name for row in _ROWS], help="these rows alone")
    parser.add_argument("--minutes", type=float, default=9, help="for all the rows together (default: %(default)s)")
    parser.add_argument("--folder", default="build/bench-gpu", help="for TensorRT's files (default: %(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny models")
    return parser.parse_args()


def _missing_for_tensorrt(is_rehearsal: bool) -> str:
    library = "tensorrt"
    if is_rehearsal:
        library = "tensorrt_rtx_bindings"
    elif find_spec("tensorrt_bindings"):
        library = "tensorrt_bindings"
    return _missing(library, *_EXPORTER)


def _missing(*modules: str) -> str:
    return ", ".join(module for module in modules if not find_spec(module))


def _show(*lines: str) -> None:
    print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted")
