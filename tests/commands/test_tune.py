import json
import shutil

import pytest

from sdtriton.client import Client
from sdtriton.export.demo import MODEL_FOLDER
from sdtriton.model_repository.manifest_file import read_manifest
from sdtriton.model_repository.tuning_file import Tuning, store_tuning
from sdtriton.pipeline.spec.manifest import Defaults
from support import engines
from support.commands import error_of, ops, ops_in_process, serving
from support.pictures import make_photo

TUNED = {"scheduler": "unipc", "steps": 9, "guidance_cutoff": 0.5, "cache_interval": 2}


@pytest.mark.slow
def test_it_finds_settings_that_hold_and_the_server_then_uses_them(demo_repository, tmp_path):
    """The paced UNet takes 0.6 s for 12 guided steps, so the device can't make more than 100 a minute as it is."""
    repository, photos = shutil.copytree(demo_repository, tmp_path / "models"), tmp_path / "photos"
    photos.mkdir()
    make_photo(40, 32).save(photos / "<img src=x>.png")
    make_photo(33, 47).save(photos / "tall.jpg")
    (photos / "notes.jpg").write_text("not a photo")
    goal = ("--rate", "110/min", "--p95", "6s", "--min-psnr", 5, "--steps", 16, "--strength", 0.75)
    quick = ("--samples", 2, "--search-time", 1)
    run = ops(
        "tune",
        "<script>",
        "--photos",
        photos,
        *goal,
        *quick,
        "--apply",
        "--json",
        cwd=tmp_path,
        env=engines.wrapped_by(engines.paced),
    )
    answer, page = json.loads(run.stdout), (tmp_path / "tune.html").read_text()

    assert "leaving out" in run.stderr and "notes.jpg" in run.stderr
    assert (answer["verdict"], answer["applied"]) == ("holds with settings", True)
    assert answer["full_quality"]["capacity"] < 110 < answer["chosen"]["capacity"]
    assert answer["real_run"]["requests"] == 20 and answer["real_run"]["in_time"] >= 0.95
    assert page.count("data:image/png") == 4 and "&lt;script&gt;" in page
    assert "<script" not in page and "<img src=x" not in page
    with serving(repository, env=engines.wrapped_by(engines.paced)) as server, Client(server.url("grpc")) as client:
        settings = answer["chosen"]["settings"]
        assert settings.items() <= client.generate("a circle", width=32, height=32).info.items()
        assert settings.items() <= client.status()["pipelines"]["sd"]["defaults"].items()
        assert client.generate("a circle", steps=2, cache_interval=1).info["cache_interval"] == 1
        ops("tune", "--reset", cwd=tmp_path)
        ops("deploy", "reload", cwd=tmp_path)
        assert client.status()["pipelines"]["sd"]["defaults"] == vars(Defaults())


@pytest.fixture
def tuned(demo_repository, tmp_path):
    repository = shutil.copytree(demo_repository, tmp_path / "models")
    store_tuning(repository, "sd", Tuning("demo", TUNED, {}, {}))
    return repository


def test_a_tuning_file_outlives_an_export_and_applies_only_to_its_model(tuned, tmp_path):
    def defaults_after_export(model):
        ops_in_process("export", "--model", model, "--target", "cpu", "--repository", tuned)
        return read_manifest(tuned, "sd").defaults

    assert defaults_after_export(shutil.copytree(MODEL_FOLDER, tmp_path / "other")) == Defaults()
    assert defaults_after_export("demo") == Defaults(**TUNED)
    assert json.loads((tuned / "sd/tuning.json").read_text())["format_version"] == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (('"format_version": 1', '"format_version": 2'), "upgrade sdtriton"),
        (('"steps": 9', '"steps": 0'), "steps must be from 1 to 500.*ops tune --reset"),
        (('"steps": 9', '"steps": 9.5'), "steps must be"),
        (('"unipc"', "7"), "can't be read"),
        (("{", "["), "can't be read"),
    ],
)
def test_a_tuning_file_that_cannot_be_used_is_named_and_kept(tuned, change, words):
    path = tuned / "sd/tuning.json"
    path.write_text(text := path.read_text().replace(*change))
    with pytest.raises(Exception, match=words):
        ops_in_process("export", "--model", "demo", "--target", "cpu", "--repository", tuned)
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--rate 40/min", "such as --rate 40/min --p95 10s"),
        ("--rate 40 --p95 1", "40/min"),
        ("--rate 4,5/min --p95 1", "more than one rate"),
        ("--rate 4/min --p95 1 --name other", "holds sd, not other"),
        ("--rate 4/min --p95 1 --size 9000x9000", "9000"),
    ],
)
def test_a_wrong_call_is_named_before_anything_starts(demo_repository, tmp_path, flags, words):
    assert words in error_of("tune", "--repository", demo_repository, *flags.split(), status=2, cwd=tmp_path)
    assert not list(tmp_path.iterdir())
