"""Wrappers for a served worker's engines. They run inside Triton, whose working folder a test can read and write."""

import os
import signal
import threading
import time
import weakref
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

STEP_SECONDS = 0.05
_LOG = "calls.log"


def wrapped_by(wrapper):
    """The environment for `ops serve`."""
    return {**os.environ, "SDTRITON_ENGINE_WRAPPER": f"{__file__}:{wrapper.__name__}"}


def graph_calls(server, model):
    """The rows of each call that has ended, such as to `sd_unet`."""
    lines = Path(server.triton().cwd(), _LOG).read_text().split("\n")[:-1]
    return [int(rows) for name, rows, _ in map(str.split, lines) if name == model]


def calls_by_rows(server, model):
    return Counter(graph_calls(server, model))


def logged(model, engine, device):
    """The metrics count calls too, but late."""
    log = os.open(_LOG, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def run(inputs, outputs=("output",)):
        results = engine.run(inputs, outputs)
        os.write(log, f"{model} {len(results['output'])} {device.torch_device}\n".encode())
        return results

    return SimpleNamespace(run=run)


def counted(model, engine, device):
    """Keeps a file in `engines/` for each engine that is in memory. It lists the graphs that were given that engine."""
    file = Path("engines", str(id(engine))).absolute()
    file.parent.mkdir(exist_ok=True)
    if not file.exists():
        weakref.finalize(engine, file.unlink)
    with file.open("a") as users:
        print(model, file=users)
    return engine


def engines_in_memory(server):
    return sorted(sorted(set(file.read_text().split())) for file in Path(server.triton().cwd(), "engines").iterdir())


def _around(ending, work):
    """A wrapper that logs every graph's calls, and has `work` make those of the graphs with such an ending."""

    def wrap(model, engine, device):
        def run(inputs, outputs=("output",)):
            return work(lambda: engine.run(inputs, outputs), next(iter(inputs.values())), inputs)

        return logged(model, SimpleNamespace(run=run) if model.endswith(ending) else engine, device)

    return wrap


def _held_to(seconds_for_rows):
    """The real denoiser, one call at a time, held to a steady pace. It leaves the cores to others."""
    one_at_a_time = threading.Lock()

    def work(run, sample, inputs):
        with one_at_a_time:
            while os.path.exists("stalled"):
                time.sleep(0.01)
            until = time.monotonic() + seconds_for_rows(len(sample))
            outputs = run()
            time.sleep(max(0, until - time.monotonic()))
            return outputs

    return _around(("_unet", "_transformer"), work)


def paced(model, engine, device):
    """A device that does one picture at a time, so that a batch never pays."""
    return _held_to(lambda rows: STEP_SECONDS * rows / 2)(model, engine, device)


def parallel(model, engine, device):
    """A device that does a batch as quickly as one picture, so that a batch always pays."""
    return _held_to(lambda rows: STEP_SECONDS)(model, engine, device)


def slow_at_first(model, engine, device):
    """Holds the first pictures of 24 px for 61 s, as a slow device would."""
    state = SimpleNamespace(until=0)

    def work(run, sample, inputs):
        if sample.shape[-1] == 3:
            state.until = state.until or time.monotonic() + 61
            time.sleep(max(0, state.until - time.monotonic()))
        return run()

    return _around("_unet", work)(model, engine, device)


def unreliable(model, engine, device):
    """Once a file `cramped` exists, it holds two rows of 32 px. A file `broken` gives it a fault, as a GPU has one."""

    def work(run, sample, inputs):
        if os.path.exists("broken"):
            device.has_faulted = lambda: True
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if os.path.exists("cramped") and sample.numel() > 2 * 4 * 4 * 4:
            raise RuntimeError("BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer")
        time.sleep(0.005)
        return run()

    return _around("_unet", work)(model, engine, device)


def killed_by_24_pixels(model, engine, device):
    """A picture of that size kills the worker, as one that exhausts the machine's memory would."""

    def work(run, sample, inputs):
        if sample.shape[-1] == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return run()

    return _around("_unet", work)(model, engine, device)
