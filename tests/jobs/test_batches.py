"""`ops query` with a folder of photos, a `filename` column and `--resume`."""

import json
import signal
import subprocess

import pytest
from PIL import Image

from support.commands import OPS, error_of, ops
from support.load import wait_until
from support.torchserve import PNG

QUICK = ("--steps", 2, "--size", "32x32")


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_each_photo_gives_a_picture_of_its_name_and_resuming_makes_only_what_is_missing(server, tmp_path):
    photos, out = tmp_path / "photos", tmp_path / "out"
    photos.mkdir()
    for name in ("cat.JPG", "Cat.png", "my dog é.v2.webp", "._cat.jpg", "notes.txt"):
        (photos / name).write_bytes(PNG)
    (photos / "damaged.jpg").write_bytes(b"no photo")
    command = ("query", "a circle", "--photos", photos, "--url", server.url("http"), *QUICK, "--json")
    first = ops(*command, "-o", f"{out}/", status=1)
    assert [each["photo"] for each in json.loads(first.stdout) if "error" in each] == [str(photos / "damaged.jpg")]
    assert names_in(out) == ["Cat-png.png", "cat-JPG.png", "my dog é.v2.png"]
    assert "\r" not in first.stderr and "%|" not in first.stderr

    (photos / "damaged.jpg").write_bytes(PNG)
    (out / "Cat-png.png").unlink()
    made = json.loads(ops(*command, "-o", out, "--resume").stdout)
    assert [each["file"] for each in made] == [str(out / "Cat-png.png"), str(out / "damaged.png")]
    assert len(names_in(out)) == 4
    assert "another folder" in error_of(*command, "-o", photos, status=2)


def test_a_filename_column_names_the_pictures(server, tmp_path):
    (tmp_path / "list.csv").write_text("Prompt;File name\na circle;one\na square;shapes\\two.JPG\na triangle;\n")
    command = (
        "query",
        "--prompts",
        "list.csv",
        "-o",
        "out/",
        "--url",
        server.url("grpc"),
        *QUICK,
        "--seed",
        1,
        "-n",
        2,
    )
    ops(*command, cwd=tmp_path)
    names = [
        "5-a-triangle-1.png",
        "6-a-triangle-2.png",
        "one-1.png",
        "one-2.png",
        "shapes/two-1.JPG",
        "shapes/two-2.JPG",
    ]
    assert names_in(tmp_path / "out") == names and Image.open(tmp_path / "out" / names[-1]).format == "JPEG"
    assert "6 of 6 pictures are there" in ops(*command, "--resume", cwd=tmp_path).stderr
    assert names_in(tmp_path / "out") == names


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_batch_reports_what_it_made_and_how_to_go_on(roomy, tmp_path, interruption):
    (tmp_path / "list.txt").write_text("".join(f"circle {number}\n" for number in range(8)))
    command = ["query", "--prompts", "list.txt", "-o", "out/", "--url", roomy.url("grpc"), "--size", "32x32", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([OPS, *command, "--steps", "12", "--concurrency", "2"], cwd=tmp_path, **pipes) as batch:
        wait_until(lambda: list(tmp_path.glob("out/*.png")))
        batch.send_signal(interruption)
        output, errors = batch.communicate()
    made = names_in(tmp_path / "out")
    assert batch.returncode == 1 and [each["file"] for each in json.loads(output)] == [f"out/{name}" for name in made]
    assert f"{len(made)} of 8 pictures are saved" in errors and "--resume" in errors and "Traceback" not in errors
    assert len(json.loads(ops(*command, "--steps", 2, "--resume", cwd=tmp_path).stdout)) == 8 - len(made)
    assert [name[0] for name in names_in(tmp_path / "out")] == list("12345678")
