"""Single-file checkpoints with the real tensors' names and shapes, and random weights."""

import math
import os
import shutil
import subprocess
import time

import diffusers
import numpy as np
import pytest
import torch

from sdtriton.client import Client
from support.commands import OPS, serving
from support.pictures import TOLERANCE, difference
from support.true_models import copy_configs, true_shapes, write_checkpoint

PROMPT, SMALL = "a lighthouse at dawn", {"width": 128, "height": 136}


def random_weights():
    random = np.random.default_rng(0)

    def values(key, shape):
        # A vector that is a weight is a norm's gain.
        is_gain = len(shape) == 1 and key.endswith("weight")
        spread = 0.02 if len(shape) < 2 else 0.6 / math.sqrt(math.prod(shape[1:]))
        return np.asarray(is_gain + spread * random.standard_normal(shape, np.float32))

    return values


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(("keys", "name"), [("sd1-ldm", "sd15"), ("sdxl-sgm", "sdxl-base")])
def test_it_exports_and_matches_diffusers(keys, name, test_data, folder, request):
    if name == "sdxl-base" and not request.config.getoption("--sdxl"):
        pytest.skip("it takes 24 GB of memory; add FLAGS=--sdxl")
    configs = copy_configs(test_data, name, folder / "configs")
    path = write_checkpoint(folder / "mine.safetensors", true_shapes(test_data, keys), random_weights())
    command = [
        OPS,
        "export",
        "--model",
        path,
        "--config",
        configs,
        "--target",
        "cpu",
        "--repository",
        folder / "models",
    ]
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"} | {
        "HF_HUB_OFFLINE": "1"
    }
    start = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen(command, env=environment).pid, 0)
    assert status == 0
    print(f"{name}: exported in {time.monotonic() - start:.0f} s, peak {usage.ru_maxrss * 1024 / 1e9:.1f} GB")

    with serving(folder / "models") as server, Client(server.url("grpc")) as client:
        picture = client.generate(PROMPT, seed=1, steps=2, scheduler="euler", **SMALL).image
        native = client.generate(PROMPT, seed=1, steps=1, scheduler="euler")
        status = [(process, process.memory_full_info().pss) for process in server.descendants()]
        print(f"{native.image.size} in one step: {native.info['timings']}, {native.info['warnings']}")
        print(f"The server then held {sum(pss for _, pss in status) / 1e9:.1f} GB")
        assert native.image.width == (512 if name == "sd15" else 1024) and np.asarray(native.image).std() > 5

    is_xl = name == "sdxl-base"
    pipeline_class = diffusers.StableDiffusionXLPipeline if is_xl else diffusers.StableDiffusionPipeline
    others = {} if is_xl else {"safety_checker": None}
    pipeline = pipeline_class.from_single_file(path, config=str(configs), torch_dtype=torch.float32, **others)
    pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipeline.scheduler.config)
    expected = pipeline(PROMPT, num_inference_steps=2, generator=torch.Generator().manual_seed(1), **SMALL).images[0]
    print(f"It differs from diffusers by {difference(picture, expected)}/255")
    assert difference(picture, expected) <= TOLERANCE
