"""What `ops query` saves, from a stand-in for the server."""

import io
import json
from contextlib import nullcontext

import pytest
from PIL import Image

from sdtriton.client import Result, SdtritonError
from sdtriton.ops.cli import ops
from support.commands import ops_in_process

FLAGGED_SEED = 2


class Server(nullcontext):
    async def load(self):
        return {"closed": None}

    async def generate(self, prompt, seed, **_):
        file = io.BytesIO()
        Image.new("RGB", (8, 8), "red").save(file, "png")
        info = {"prompt": prompt, "seed": seed, "width": 8, "height": 8, "output_format": "png", "warnings": []}
        if prompt == "region":
            info |= {"region": [0, 0, 4, 4], "drawn_size": [4, 4]}
        return Result(file.getvalue(), {**info, "flagged": seed == FLAGGED_SEED})


@pytest.fixture
def query(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sdtriton.ops.query.AsyncClient", lambda *_, **__: Server())
    return lambda line: ops_in_process("query", *line.split())


def test_no_metadata(query, tmp_path):
    query("secret --seed 1 -o with.png")
    query("secret --seed 1 -o without.png --no-metadata")
    with_settings, without = Image.open("with.png"), Image.open("without.png")
    assert "secret" in with_settings.text["parameters"] and not without.text
    assert with_settings.tobytes() == without.tobytes()


def test_a_big_photos_size_is_no_setting(query):
    query("region --seed 1 -o out.png")
    settings = json.loads(Image.open("out.png").text["parameters"])
    assert settings["seed"] == 1 and not settings.keys() & {"width", "height", "region", "drawn_size"}


def test_a_flagged_image_replaces_no_file(query, tmp_path):
    (tmp_path / "out.png").write_text("mine")
    with pytest.raises(SdtritonError, match="safety checker flagged the picture with seed 2"):
        query("a --seed 2 -o out.png")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_images_beside_a_flagged_one_are_saved(query, tmp_path, capsys):
    with pytest.raises(SdtritonError, match="1 of 3 pictures failed"):
        query("a --seed 1 -n 3 --concurrency 1 --json")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a-1.png", "a-3.png"]
    printed = capsys.readouterr()
    flagged = json.loads(printed.out)[1]
    assert flagged["info"]["flagged"] and "file" not in flagged and flagged["error"] in printed.err


def test_the_encoding_flag(query, tmp_path):
    (tmp_path / "list.txt").write_text("красный круг", "cp1251")
    query("--prompts list.txt --encoding cp1251 --seed 1 -o out.png")
    assert json.loads(Image.open("out.png").text["parameters"])["prompt"] == "красный круг"


@pytest.mark.parametrize("command", ["query", "bench", "tune"])
def test_each_command_that_reads_prompts_has_it(command):
    assert {"prompts", "encoding"} <= {option.name for option in ops.commands[command].params}
