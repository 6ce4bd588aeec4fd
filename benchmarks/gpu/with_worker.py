"""The worker that Triton runs, here in this process, on the models of a diffusers pipeline."""

import io
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from sdtriton.export.models.describe_transformer import describe_transformer
from sdtriton.export.settings import ModelOverrides
from sdtriton.export.sources import open_without_weights
from sdtriton.pipeline.engines import TORCH, Engine
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.engines.opening import on_device
from sdtriton.pipeline.engines.torch_engine import TorchEngine
from sdtriton.pipeline.images.compositing import paste_back
from sdtriton.pipeline.loras.files import LoraFolder
from sdtriton.pipeline.models.architecture import VAE_GRAPHS, Architecture
from sdtriton.pipeline.models.sd import StableDiffusion
from sdtriton.pipeline.models.sdxl import StableDiffusionXl
from sdtriton.pipeline.request.job import Job
from sdtriton.pipeline.request.rows import check_row, make_job
from sdtriton.pipeline.spec.manifest import TOKENIZER_FILES, Defaults, Limits, Manifest
from sdtriton.pipeline.spec.profiles import Profile, Shape
from sdtriton.pipeline.text.prompts import PromptTokenizer
from sdtriton.runtime.monitoring.counters import Counters
from sdtriton.runtime.scheduling.calibration import Calibration
from sdtriton.runtime.scheduling.cost_model import CostModel
from sdtriton.runtime.scheduling.queued_request import QueuedRequest
from sdtriton.runtime.state.shared_state import SharedState
from sdtriton.runtime.worker.active_job import ActiveGeneration
from sdtriton.runtime.worker.worker import Worker

from ..random_transformers import write_configs
from .requests import GUIDANCE_SCALE, STRENGTH, Request

_MAX_BATCH = 4
# As if a call took this long whatever it held, so that a batch pays until the worker has learned otherwise.
_FIRST_GUESS_SECONDS = 0.01


class RehearsalDevice(Device):
    """The CPU, on a GPU's path: fixed buffers, profiles, and a call queued ahead."""

    calls_ahead = 1

    def __init__(self) -> None:
        super().__init__()
        self.is_cpu = False


def describe(pipeline: Any, longest_side: int) -> Manifest:
    """What export would say of it, but with one profile for each graph."""
    if hasattr(pipeline, "unet"):
        architecture, defaults = _architecture_of(pipeline), Defaults(guidance_scale=GUIDANCE_SCALE, strength=STRENGTH)
    else:
        architecture, defaults = _describe_transformer(pipeline)
    native, longest = (side // architecture.vae_scale for side in (architecture.native_width, longest_side))

    def profile(usual_rows: int, most_rows: int) -> list[Profile]:
        return [Profile(Shape(1, 1, 1, 1), Shape(usual_rows, native, native, 1), Shape(most_rows, longest, longest, 1))]

    rows = architecture.cfg_batch_size
    return Manifest(
        name="sd",
        source="benchmark",
        family=architecture.kind,
        target="cuda",
        precision="fp16",
        architecture=architecture,
        defaults=defaults,
        untuned_defaults=Defaults(),
        limits=Limits(longest_side, longest_side, _MAX_BATCH),
        scheduler_class=type(pipeline.scheduler).__name__,
        scheduler_config={key: value for key, value in pipeline.scheduler.config.items() if not key.startswith("_")},
        scheduler_corrections={},
        graphs={},
        versions={},
        engine=TORCH,
        profiles={
            "text_encoder": [
                Profile(Shape(1, 1, 1, 1), Shape(rows, 1, 1, 1), Shape(architecture.text_batch_size, 1, 1, 1))
            ],
            **dict.fromkeys(architecture.denoisers, profile(rows, rows * _MAX_BATCH)),
            **dict.fromkeys(VAE_GRAPHS, profile(1, 1)),
        },
    )


def torch_engines(pipeline: Any, manifest: Manifest, device: Device) -> dict[str, Engine]:
    """They take over the pipeline's models, which diffusers can't use afterwards."""
    architecture, components = manifest.architecture, pipeline.components
    if architecture.kind == "flux2":
        # As export does, it leaves out the language model's head.
        components["text_encoder"] = pipeline.text_encoder.model
    return {
        graph: on_device(TorchEngine(architecture.make_module(graph, components)), graph, manifest, device)
        for graph in architecture.graphs
    }


class LocalWorker:
    """Requests are served in the order that they came."""

    def __init__(self, manifest: Manifest, engines: Mapping[str, Engine], device: Device, folder: Path) -> None:
        self._manifest, self._tokenizer = manifest, PromptTokenizer(folder, manifest)
        self.loras, counters = LoraFolder(folder, manifest.name), Counters(SharedState(folder), manifest.name)
        self.worker = Worker(manifest, engines, device, counters, lora_folder=self.loras)
        self._queue: dict[int, QueuedRequest] = {}
        self._numbers = itertools.count(1)
        # Calibrating would spend half a minute on predictions, which only admission needs.
        costs = {graph: CostModel([_FIRST_GUESS_SECONDS, 0, 0, 0]) for graph in engines}
        self._loop = self.worker.start(Calibration(costs, 0), lambda: (list(self._queue.values()), 1))

    def job(self, **inputs: Any) -> Job:
        """They are a client's."""
        cells = {name: _cell(value) for name, value in inputs.items() if value is not None}
        return make_job(check_row(cells, self._manifest), self._manifest, self._tokenizer)

    def submit(self, *jobs: Job) -> list[ActiveGeneration]:
        """They arrive together."""
        pictures = []
        for job in jobs:
            job.request_id = number = next(self._numbers)
            self._queue[number] = QueuedRequest(
                number, number, 1, time.monotonic(), math.inf, None, total_work=1, remaining_work=1
            )
            pictures.append(self.worker.make_generation(job))
            pictures[-1].result.add_done_callback(self._leaving(number))
        self._loop.add(*pictures)
        return pictures

    def draw(self, requests: Sequence[Request]) -> list[np.ndarray]:
        pictures = []
        for each in requests:
            inputs = {"prompt": each.prompt, "steps": each.steps, "seed": each.seed, "init_image": each.photo}
            pictures += self.submit(self.job(**inputs, width=each.size[0], height=each.size[1]))
        return [pixels_of(picture) for picture in pictures]

    def close(self) -> None:
        self._loop.close()

    def _leaving(self, request_id: int) -> Callable[[object], object]:
        return lambda _: self._queue.pop(request_id)


@contextmanager
def local_worker(
    pipeline: Any, manifest: Manifest, engines: Mapping[str, Engine], device: Device
) -> Iterator[LocalWorker]:
    with TemporaryDirectory() as folder:
        for file, tokenizer in zip(TOKENIZER_FILES, _tokenizers_of(pipeline), strict=False):
            Path(folder, file).parent.mkdir(exist_ok=True)
            tokenizer.backend_tokenizer.save(str(folder / file))
        with closing(LocalWorker(manifest, engines, device, Path(folder))) as worker:
            yield worker


def pixels_of(picture: ActiveGeneration) -> np.ndarray:
    """Waits for them."""
    picture.job.output_image = picture.result.result()
    return paste_back(picture.job)


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, int | float):
        return value
    file = io.BytesIO()
    value.save(file, "BMP")
    return file.getvalue()


def _tokenizers_of(pipeline: Any) -> list[Any]:
    return [pipeline.components[name] for name in ("tokenizer", "tokenizer_2") if name in pipeline.components]


def _describe_transformer(pipeline: Any) -> tuple[Architecture, Defaults]:
    with TemporaryDirectory() as folder:
        write_configs(pipeline, Path(folder))
        source = open_without_weights(folder).source
        family, architecture, _ = describe_transformer(source, ModelOverrides(), needs_vocabularies=True)
    return architecture, family.defaults


def _architecture_of(pipeline: Any) -> Architecture:
    unet, vae, tokenizers = pipeline.unet.config, pipeline.vae.config, _tokenizers_of(pipeline)
    side = unet.sample_size * pipeline.vae_scale_factor
    shared = {
        "native_width": side,
        "native_height": side,
        "latent_channels": vae.latent_channels,
        "vae_scale": pipeline.vae_scale_factor,
        "vae_scaling_factor": vae.scaling_factor,
        "vae_channels": max(vae.block_out_channels[:2]),
        "has_tiny_vae": False,
        "feature_channels": unet.block_out_channels[0],
        "text_length": tokenizers[0].model_max_length,
        "pad_tokens": [tokenizer.pad_token_id for tokenizer in tokenizers],
        "start_token": tokenizers[0].bos_token_id,
        "end_token": tokenizers[0].eos_token_id,
    }
    text = pipeline.text_encoder.config
    if len(tokenizers) == 1:
        return StableDiffusion(**shared, text_widths=[text.hidden_size])
    second = pipeline.text_encoder_2.config
    return StableDiffusionXl(
        **shared,
        text_widths=[text.hidden_size, second.hidden_size],
        pooled_width=second.projection_dim,
        zeros_for_no_negative=True,
    )
