"""The demo model draws what it is told, as served, with the default settings."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from sdtriton.export.demo import MODEL_FOLDER
from sdtriton.export.demo.reading import see
from sdtriton.export.demo.scenes import SCENES, Scene, draw_scene
from support.pictures import make_photo


def test_the_pixel_check_reads_true_pictures_and_no_others():
    rng = random.Random(0)
    for scene in SCENES:
        assert see(draw_scene(scene, (rng.randint(64, 128), rng.randint(64, 128)), rng)) == scene
    assert all(see(make_photo(64, 64, seed)).shape is None for seed in range(20))
    assert see(draw_scene(Scene("red", "circle", "blue"), (64, 64), rng).resize((64, 44))).shape is None


@pytest.mark.parametrize(
    ("sides", "shortcuts"),
    [
        pytest.param((64, 64), {}, id="64"),
        pytest.param((64, 64), {"guidance_cutoff": 0.5, "cache_interval": 3}, id="64 with shortcuts"),
        pytest.param((48, 128), {}, id="48 to 128", marks=pytest.mark.slow),
        pytest.param((128, 128), {}, id="128", marks=pytest.mark.slow),
    ],
)
def test_colours_and_shapes(client, sides, shortcuts):
    def draw(seed):
        rng = random.Random(seed)
        size = {"width": rng.randint(*sides), "height": rng.randint(*sides)}
        return see(client.generate(SCENES[seed].prompt, seed=seed, **size, **shortcuts).image)

    with ThreadPoolExecutor(8) as pool:
        pairs = list(zip(pool.map(draw, range(len(SCENES))), SCENES, strict=True))
    colours = sum((seen.colour, seen.background) == (scene.colour, scene.background) for seen, scene in pairs)
    shapes = sum(seen.shape == scene.shape for seen, scene in pairs)
    print(f"Of {len(SCENES)} pictures, {colours} have both colours right and {shapes} the shape")
    assert colours >= 0.95 * len(SCENES)
    assert shapes >= 0.90 * len(SCENES)


def test_it_is_small():
    assert 0 < sum(path.stat().st_size for path in MODEL_FOLDER.rglob("*.safetensors")) <= 10_000_000
