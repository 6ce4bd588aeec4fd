"""The fp16 repository on real Triton, with --allow-cpu."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from sdtriton.client import Client, ServerError
from sdtriton.export.demo.reading import see
from sdtriton.export.demo.scenes import SCENES
from support.commands import ops, serving
from support.load import altered_copy
from support.pictures import make_mask, psnr
from support.stock import post_json

# As fp16 would, these give NaN for some rows: the UNet at the first of two steps, the decoder at one width.
OVERFLOWING = """
    def initialize(self, args):
        import os, pathlib, numpy

        super().initialize(args)
        run = self._engine.run

        def overflowing(inputs, wanted):
            pathlib.Path({folder!r}, args["model_name"] + str(os.getpid())).touch()
            output = run(inputs, wanted)["output"]
            if "timestep" in inputs:
                output[inputs["timestep"][:, 0] == 501] = numpy.nan
            return {{"output": output * (numpy.inf if output.shape[-1] == 24 else 1)}}

        self._engine.run = overflowing
"""
TWO_GPUS = """
from sdtriton.hardware import gpus
from sdtriton.runtime.triton import stage

stage.find_gpus = lambda: gpus.Gpus((None, None))
"""


@pytest.mark.slow
def test_it_warns_and_draws_the_demos_prompts(cuda_repository, oracle):
    with (
        serving(cuda_repository, "--allow-cpu", stderr=subprocess.PIPE) as server,
        Client(server.url("grpc")) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        assert server.process.stderr.readline().startswith("Warning: sd runs on the CPU")
        assert "on cpu, not on cuda" in ops("status", "--url", server.url("http")).stdout
        pictures = list(pool.map(lambda seed: client.generate(SCENES[seed].prompt, seed=seed).image, range(90)))
        assert sum(see(picture) == scene for picture, scene in zip(pictures, SCENES, strict=True)) >= 0.95 * 90
        for task in ({}, {"init_image": pictures[0]}, {"init_image": pictures[0], "mask_image": make_mask(64, 64)}):
            request = {"seed": 1, "strength": 0.8, **task} if task else {"seed": 1, "width": 200, "height": 72}
            served = client.generate(SCENES[40].prompt, **request).image
            print(decibels := psnr(served, oracle.draw(SCENES[40].prompt, **request)), "dB")
            assert decibels >= 40


def test_nan_fails_one_request_and_two_devices_share_the_rest(cuda_repository, tmp_path):
    overflowing = OVERFLOWING.format(folder=str(tmp_path))
    repository = altered_copy(cuda_repository, tmp_path, unet=overflowing, vae_decoder=overflowing, denoise=TWO_GPUS)
    for part in ("prepare", "denoise", "finish", "jobs", "stream"):
        (repository / f"sd_{part}/configs/cpu.pbtxt").unlink()
    unet = repository / "sd_unet/configs/cpu.pbtxt"
    unet.write_text(unet.read_text().replace("count: 1", "count: 2"))

    with (
        serving(repository, "--allow-cpu") as server,
        Client(server.url("grpc")) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        for warmed in tmp_path.glob("sd_unet*"):
            warmed.unlink()
        sound = [pool.submit(client.generate, scene.prompt, seed=1, steps=90) for scene in SCENES[:4]]
        with pytest.raises(ServerError, match=r"unet's numbers overflowed.*--precision fp32"):
            client.generate("", steps=2)
        status, body = post_json(server, prompt="", steps=3, width=24)
        assert status == 500 and "vae_decoder's numbers overflowed" in json.dumps(body)
        assert [see(future.result().image) for future in sound] == SCENES[:4]
    assert len(list(tmp_path.glob("sd_unet*"))) == 2
