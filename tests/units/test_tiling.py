import asyncio
from dataclasses import replace

import numpy as np
import pytest

from sdtriton.hardware.cgroups import free_memory
from sdtriton.pipeline.batches import OutOfMemoryError
from sdtriton.pipeline.images import tiling
from sdtriton.pipeline.spec.manifest import Manifest

LATENTS = np.random.default_rng(0).standard_normal((1, 4, 130, 97), np.float32)


@pytest.fixture(scope="module")
def sd15(demo_repository):
    demo = Manifest.read(demo_repository, "sd")
    return replace(demo, architecture=replace(demo.architecture, native_width=512, native_height=512, vae_channels=256))


def decode(manifest, on_gpu, most_cells=1e9):
    """With a VAE that only enlarges, so that tiles must change nothing. Returns the longest side that it was given."""
    sides = []

    async def enlarge(latents):
        if latents[0, 0].size > most_cells:
            raise OutOfMemoryError("vae_decoder")
        sides.append(8 * max(latents.shape[2:]))
        return latents.repeat(8, 2).repeat(8, 3)

    output, warning = asyncio.run(tiling.run_vae(enlarge, LATENTS, manifest, on_gpu))
    assert np.allclose(output, LATENTS.repeat(8, 2).repeat(8, 3), atol=1e-6)
    assert (f"tiles of {max(sides)} px" in warning) if len(sides) > 1 else warning is None
    return max(sides)


@pytest.mark.parametrize(("free", "side"), [(8e9, 1040), (2e9, 512), (1e9, 256), (0, 256)])
def test_on_a_cpu_the_free_memory_decides(sd15, monkeypatch, free, side):
    monkeypatch.setattr(tiling, "free_memory", lambda: free)
    assert decode(sd15, on_gpu=False) == side
    assert decode(sd15, on_gpu=True) == 1040


def test_a_call_that_runs_out_of_memory_is_made_again_in_tiles(sd15):
    assert decode(sd15, on_gpu=True, most_cells=64 * 64) == 512
    assert decode(sd15, on_gpu=True, most_cells=32 * 32) == 256
    with pytest.raises(OutOfMemoryError):
        decode(sd15, on_gpu=True, most_cells=100)


def test_a_containers_limit_bounds_the_free_memory(tmp_path):
    (tmp_path / "memory.max").write_text("3000000\n")
    (tmp_path / "memory.stat").write_text("anon 1000000\nfile 900000\nshmem 500000\nanon_thp 7\n")
    assert free_memory(tmp_path) == 1_500_000
