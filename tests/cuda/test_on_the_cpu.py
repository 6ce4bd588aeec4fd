"""The fp16 repository on real Triton, with --allow-cpu."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from sdtriton.client import Client
from sdtriton.export.demo.reading import see
from sdtriton.export.demo.scenes import SCENES
from support.commands import ops, serving
from support.pictures import make_mask, psnr


@pytest.mark.slow
def test_it_warns_and_generates_the_demos_prompts(cuda_repository, oracle):
    with (
        serving(cuda_repository, "--allow-cpu", stderr=subprocess.PIPE) as server,
        Client(server.url("grpc")) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        assert "Warning: sd runs on the CPU" in server.process.stderr.readline()
        assert "on cpu, not on cuda" in ops("status", "--url", server.url("http")).stdout
        images = list(pool.map(lambda seed: client.generate(SCENES[seed].prompt, seed=seed).image, range(90)))
        assert sum(see(image) == scene for image, scene in zip(images, SCENES, strict=True)) >= 0.95 * 90
        for task in ({}, {"init_image": images[0]}, {"init_image": images[0], "mask_image": make_mask(64, 64)}):
            request = {"seed": 1, "strength": 0.8, **task} if task else {"seed": 1, "width": 200, "height": 72}
            served = client.generate(SCENES[40].prompt, **request).image
            print(decibels := psnr(served, oracle.draw(SCENES[40].prompt, **request)), "dB")
            assert decibels >= 40
