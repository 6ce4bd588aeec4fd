from dataclasses import replace
from types import SimpleNamespace

import pytest

from sdtriton.export.demo import MODEL_FOLDER
from sdtriton.hardware.cgroups import free_memory
from sdtriton.pipeline.images.tiles import vae_call_areas
from support.oracle import Oracle
from support.pictures import TOLERANCE, difference, make_mask, make_photo

PROMPT = "a green triangle on a white background"


@pytest.fixture(scope="module")
def tiled(demo):
    return replace(demo, manifest=replace(demo.manifest, limits=replace(demo.manifest.limits, vae_tile=64)))


@pytest.mark.parametrize("photo", [{}, {"init_image": make_photo(104, 80), "mask_image": make_mask(104, 80)}])
def test_tiles_are_those_of_diffusers(demo, tiled, photo):
    oracle, request = Oracle(MODEL_FOLDER), {"seed": 2, "steps": 3, **(photo or {"width": 104, "height": 80})}
    oracle.pipeline.vae.enable_tiling()
    picture = tiled.draw(PROMPT, **request)
    assert difference(picture, oracle.draw(PROMPT, **request)) <= TOLERANCE
    assert difference(picture, demo.draw(PROMPT, **request)) > TOLERANCE


@pytest.mark.parametrize(("size", "calls"), [((64, 64), 1), ((65, 10), 2), ((104, 80), 6)])
def test_the_size_alone_decides_and_admission_counts_each_tile(tiled, size, calls):
    def decode(inputs, outputs):
        results = tiled.engines["vae_decoder"].run(inputs)
        areas.append(results["output"][0, 0].numel())
        return results

    areas, request = [], {"width": size[0], "height": size[1], "steps": 1}
    replace(tiled, engines={**tiled.engines, "vae_decoder": SimpleNamespace(run=decode)}).draw(**request)
    job = tiled.job(**request)
    assert len(areas) == calls and sorted(areas) == sorted(vae_call_areas(job.params, tiled.manifest))
    assert ["tiles of 64 px" in warning for warning in job.warnings] == [True] * (calls > 1)


def test_a_containers_limit_bounds_the_free_memory(tmp_path):
    (tmp_path / "memory.max").write_text("3000000\n")
    (tmp_path / "memory.stat").write_text("anon 1000000\nfile 900000\nshmem 500000\nanon_thp 7\n")
    assert free_memory(tmp_path) == 1_500_000
