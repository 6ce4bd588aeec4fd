"""What each row measures. `python -m benchmarks.gpu.rows NAME FOLDER [--rehearse]` is one row's process."""

import gc
import logging
import math
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers

from sdtriton.pipeline.engines.device import Device, open_device

from .. import random_transformers
from . import models
from .budget import send
from .figures import BLOCKS_COMPILED, COMPILED, DEMO, EAGER, PHOTOS, SD15, SDXL, TENSORRT, WORKER, Figure
from .requests import PHOTO_SIZES, Request, from_photo
from .timing import Draw, time_pictures
from .with_diffusers import compile_blocks, compile_whole, drawing_with
from .with_worker import LocalWorker, RehearsalDevice, describe, local_worker, torch_engines

_TIMED_STEPS = 30
# The oracle is slow, and a fault shows as well in a few steps.
_CHECKED_STEPS = 8
# Of each contender's timed rounds. The driver needs some seconds to tell the busy share.
_LEAST_SECONDS = 4
# A rehearsal's sides, and its steps, are this many times fewer.
_REHEARSAL_SHRINKS = 8
# Besides the weights, for a picture of 1024 px.
_WORKING_BYTES = 5 * 10**9

# By case.
Requests = Mapping[str, Sequence[Request]]


class Bench:
    def __init__(self, folder: Path, is_rehearsal: bool) -> None:
        self._folder, self._is_rehearsal = folder, is_rehearsal
        self._device: Device
        self._shrinks, self._least_seconds, self._dtype = 1, _LEAST_SECONDS, torch.float16
        if is_rehearsal:
            self._shrinks, self._least_seconds, self._dtype = _REHEARSAL_SHRINKS, 0, torch.float32
            self._device = RehearsalDevice()
        else:
            self._device = open_device("cuda:0")
        steps = _TIMED_STEPS // self._shrinks
        self._timed = {
            SD15: [Request(self._shrunk((512, 512)), steps)],
            SDXL: [Request(self._shrunk((1024, 1024)), steps)],
            PHOTOS: [from_photo(self._shrunk(size), steps, seed) for seed, size in enumerate(PHOTO_SIZES)],
        }

    def run(self, row: str) -> None:
        match row:
            case "demo":
                self._check_demo(WORKER)
            case "sd15":
                self._race(self._sd15(), WORKER, SD15, PHOTOS)
            case "sdxl":
                self._race(self._sdxl(), WORKER, SDXL)
            case "sd15-compiled":
                pipeline = self._sd15().to(self._dtype)
                compile_whole(pipeline)
                self._time(drawing_with(pipeline), COMPILED, SD15)
            case "sdxl-compiled":
                pipeline = self._sdxl().to(self._dtype)
                compile_blocks(pipeline, for_any_size=False)
                self._time(drawing_with(pipeline), BLOCKS_COMPILED, SDXL)
            case "photos-compiled":
                pipeline = self._sd15().to(self._dtype)
                compile_blocks(pipeline, for_any_size=True)
                self._time(drawing_with(pipeline), BLOCKS_COMPILED, PHOTOS)
            case "demo-tensorrt":
                self._check_demo(TENSORRT)
            case "sd15-tensorrt":
                self._race(self._sd15(), TENSORRT, SD15, PHOTOS)
            case _ if row in random_transformers.MODELS:
                self._race_transformer(row)
            case _:
                raise ValueError(f"There is no row {row}")

    def _check_demo(self, contender: str) -> None:
        """Only a trained model shows that the prompt is heeded. These arrive together, so their batches change."""
        requests = [Request((64, 64), steps, seed=steps) for steps in (8, 11, 14)]
        requests += [replace(requests[0], size=(128, 72), prompt="a white square on a green background")]
        requests += [from_photo((72, 96), 10, seed=0)]
        self._compare(models.load_demo(self._device.torch_device), contender, DEMO, {DEMO: requests}, timed=())

    def _race(self, pipeline: Any, contender: str, *cases: str) -> None:
        checked = {case: [self._for_checking(self._timed[case][0])] for case in cases}
        self._compare(pipeline, contender, cases[0], checked, timed=cases)

    def _race_transformer(self, name: str) -> None:
        """Two blocks of the true width are checked, since a whole model in fp32 fits on few cards. All are timed."""
        model, device = random_transformers.MODELS[name], self._device.torch_device
        case, request = model.title, Request(self._shrunk((1024, 1024)), max(2, model.steps // self._shrinks))
        self._timed[case] = [request]
        # As export has it on a GPU, unless the values are too large for fp16.
        dtype = self._dtype if name == "sd35" or self._is_rehearsal else torch.bfloat16

        pipeline = random_transformers.make_pipeline(name, "tiny" if self._is_rehearsal else "two blocks", device)
        checked = [self._for_checking(request)]
        (expected,) = drawing_with(pipeline, model.guidance_scale)(checked)
        with self._transformer_worker(pipeline.to(dtype), request) as worker:
            send(Figure(case, WORKER, psnr=_psnr(worker.draw(checked)[0], expected)))
        del pipeline, worker
        gc.collect()

        if not self._is_rehearsal:
            torch.cuda.empty_cache()
            parts = random_transformers.models_of(random_transformers.make_pipeline(name, "true", torch.device("meta")))
            needed = _WORKING_BYTES + 2 * sum(part.num_parameters() for part in parts.values())
            if needed > torch.cuda.mem_get_info(device)[0]:
                print(f"[{name}] Not timed, since diffusers needs {needed / 1e9:.0f} GB of the GPU", file=sys.stderr)
                return
        pipeline = random_transformers.make_pipeline(name, "tiny" if self._is_rehearsal else "true", device, dtype)
        self._time(drawing_with(pipeline, model.guidance_scale), EAGER, case)
        with self._transformer_worker(pipeline, request) as worker:
            self._time(worker.draw, WORKER, case)

    def _transformer_worker(self, pipeline: Any, request: Request) -> AbstractContextManager[LocalWorker]:
        manifest = describe(pipeline, max(request.size))
        # As export has it, whatever the transformer's type.
        pipeline.vae.to(self._dtype)
        return local_worker(pipeline, manifest, torch_engines(pipeline, manifest, self._device), self._device)

    def _compare(self, pipeline: Any, contender: str, model: str, checked: Requests, timed: Sequence[str]) -> None:
        """One copy of the weights is the oracle in fp32, then diffusers' in fp16, and then the worker's."""
        expected = {case: drawing_with(pipeline)(requests) for case, requests in checked.items()}
        pipeline.to(self._dtype)
        self._time(drawing_with(pipeline), EAGER, *timed)

        every = [*checked.values(), *(self._timed[case] for case in timed)]
        longest = max(max(request.size) for requests in every for request in requests)
        manifest = describe(pipeline, 8 * math.ceil(longest / 8))
        if manifest.architecture.kind == "sdxl":
            # As export keeps it, and as diffusers runs it.
            pipeline.vae.float()
        if contender == TENSORRT:
            from .with_tensorrt import tensorrt_engines

            engines = tensorrt_engines(pipeline, manifest, self._device, self._folder / model)
        else:
            engines = torch_engines(pipeline, manifest, self._device)
        with local_worker(pipeline, manifest, engines, self._device) as worker:
            for case, requests in checked.items():
                send(Figure(case, contender, psnr=min(map(_psnr, worker.draw(requests), expected[case]))))
            self._time(worker.draw, contender, *timed)

    def _time(self, draw: Draw, contender: str, *cases: str) -> None:
        for case in cases:
            seconds, busy = time_pictures(draw, self._timed[case], self._device.torch_device, self._least_seconds)
            send(Figure(case, contender, seconds=seconds, busy=busy))

    def _for_checking(self, request: Request) -> Request:
        """diffusers would shrink a photo to a multiple of 8, where the worker pads it."""
        steps = min(request.steps, _CHECKED_STEPS)
        if not request.photo:
            return replace(request, steps=steps)
        width, height = (side - side % 8 for side in request.size)
        return from_photo((width, height), steps, request.seed)

    def _shrunk(self, size: tuple[int, int]) -> tuple[int, int]:
        return size[0] // self._shrinks, size[1] // self._shrinks

    def _sd15(self) -> Any:
        return models.make_sd15(self._device.torch_device, self._is_rehearsal)

    def _sdxl(self) -> Any:
        return models.make_sdxl(self._device.torch_device, self._is_rehearsal)


def _psnr(picture: np.ndarray, expected: np.ndarray) -> float:
    error = np.square(picture.astype(float) - expected).mean()
    return 10 * math.log10(255**2 / max(error, 1e-9))


def _quieten_libraries() -> None:
    """The worker's own warnings, such as of a CUDA graph that it could not capture, still show."""
    warnings.simplefilter("ignore")
    for library in (diffusers, transformers):
        library.logging.set_verbosity(logging.ERROR)
        library.logging.disable_progress_bar()


if __name__ == "__main__":
    _quieten_libraries()
    Bench(Path(sys.argv[2]), is_rehearsal="--rehearse" in sys.argv).run(sys.argv[1])
