import json
import os
import subprocess
import sys

import pytest
from PIL import Image

from support.commands import error_of, ops
from support.pictures import TOLERANCE, difference, make_mask, make_photo

PROMPT = "a red circle on a blue background"


@pytest.fixture
def query(server, tmp_path):
    def run(*arguments, runner=ops, **options):
        return runner("query", "--url", server.url("http"), "--steps", 3, *arguments, cwd=tmp_path, **options)

    return run


def settings_in(path):
    return json.loads(Image.open(path).text["parameters"])


def test_help_imports_no_torch():
    script = "import sys; from sdtriton.ops.cli import ops; ops(['--help'], standalone_mode=False); print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"demo", "export", "query", "serve", "status"} <= set(words)
    assert not {"torch", "diffusers", "transformers", "onnxruntime"} & set(words)


def test_the_png_holds_the_settings_that_make_it_again(query, client, tmp_path):
    query("café 🙂", "--size", "40x56", "--scheduler", "euler_a", "--guidance-scale", 3.3, "-o", "out.png")
    settings = settings_in(tmp_path / "out.png")
    assert {"prompt": "café 🙂", "width": 40, "height": 56, "guidance_scale": 3.3}.items() <= settings.items()
    del settings["flagged"], settings["warnings"]
    assert difference(client.generate(**settings).image, Image.open(tmp_path / "out.png")) <= TOLERANCE


def test_inpainting_over_grpc(query, server, oracle, tmp_path):
    photo, mask = make_photo(64, 48), make_mask(64, 48)
    photo.save(tmp_path / "photo.png")
    mask.save(tmp_path / "mask.png")
    query(PROMPT, "--image=photo.png", "--mask=mask.png", "--seed=2", "-o", "out.png", "--url", server.url("grpc"))
    expected = oracle.draw(PROMPT, init_image=photo, mask_image=mask, seed=2, steps=3)
    assert difference(Image.open(tmp_path / "out.png"), expected) <= TOLERANCE


def test_only_a_named_file_is_overwritten(query, tmp_path):
    kept = [tmp_path / name for name in ("a-circle-1.png", "out.png", "out-1.png")]
    for path in kept:
        path.write_text("mine")
    query("a circle", "--seed", 1)
    query("a circle", "--seed", 7, "-n", 2, "-o", "out.png")
    assert [path.read_text() for path in kept] == ["mine"] * 3
    seeds = {path.name: settings_in(path)["seed"] for path in tmp_path.iterdir() if path not in kept}
    assert seeds == {"a-circle-1-2.png": 1, "out-1-2.png": 7, "out-2.png": 8}

    query("a circle", "--strength", 2, "-o", "out.png", status=2)
    assert kept[1].read_text() == "mine"
    query("a circle", "--seed", 3, "-o", "out.png")
    assert settings_in(kept[1])["seed"] == 3


@pytest.mark.parametrize("prompt", ["../../up; $(x) \\ con\n", "", "赤" * 500, "𠮷" * 500])
def test_a_prompt_makes_a_safe_file_name(query, tmp_path, prompt):
    [report] = json.loads(query(prompt, "-o", "new/folder/", "--json").stdout)
    assert list((tmp_path / "new/folder").iterdir()) == [tmp_path / report["file"]]
    assert report["info"]["prompt"] == prompt


def test_a_locale_that_lacks_the_prompts_letters(query, tmp_path):
    (tmp_path / "list.txt").write_text("café 赤 circle", "utf-8")
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    query("--prompts", "list.txt", "--seed", 1, env=ascii_only)
    assert settings_in(tmp_path / "1-caf-circle-1.png")["prompt"] == "café 赤 circle"


def test_the_suffix_picks_the_format(query, tmp_path):
    query(PROMPT, "-o", "out.JPG")
    assert Image.open(tmp_path / "out.JPG").format == "JPEG"


def test_a_table_of_prompts_survives_a_bad_row(query, tmp_path):
    (tmp_path / "list.csv").write_text("Prompt;Seed;Steps\r\na circle;5;\r\na square;6;0\r\né;7;2\r\n", "utf-8-sig")
    result = query("--prompts", "list.csv", "-o", "out", status=1)
    assert "list.csv, line 3: steps must be" in result.stderr
    assert "1 of 3 pictures failed" in result.stderr
    saved = {path.name: settings_in(path)["steps"] for path in (tmp_path / "out").iterdir()}
    assert saved == {"1-a-circle-5.png": 3, "3-é-7.png": 2}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "PROMPT or --prompts"),
        (["x", "--size", "big"], "WIDTHxHEIGHT"),
        (["x", "--size", "200x200"], "--max-size"),
        (["x", "--size", "9x9", "--width", "9"], "either --size"),
        (["x", "--image", "absent.png"], "absent.png"),
        (["x", "--image", __file__], "init_image is not an image"),
        (["x", "-o", "out.gif"], ".png"),
        (["x", "-o", "out.png", "--output-format", "jpeg"], "jpeg"),
        (["x", "--name", "../sd"], "not a name"),
    ],
)
def test_a_wrong_call(query, tmp_path, arguments, words):
    assert words in query(*arguments, runner=error_of, status=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_status_shows_each_pipelines_defaults(server, protocol):
    report = json.loads(ops("status", "--url", server.url(protocol), "--json").stdout)
    assert report["ready"]
    assert {name: pipeline["max_size"] for name, pipeline in report["pipelines"].items()} == {
        "sd": [128, 128],
        "tiny": [1024, 1024],
    }
    text = ops("status", "--url", server.url(protocol)).stdout
    assert "512x512, 30 steps, guidance 7.5, strength 0.8 (1 with a mask)" in text
