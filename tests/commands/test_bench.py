"""`ops bench`, with the real perf_analyzer. The first test to need it fetches NVIDIA's wheel."""

import base64
import io
import json
import os
import shlex

import pytest
from PIL import ExifTags, Image

from sdtriton.ops.bench import parse_concurrency
from sdtriton.ops.options import parse_rates
from sdtriton.tuning.load_test.levels import Level
from sdtriton.tuning.load_test.perf_analyzer import find_perf_analyzer
from support.commands import error_of, ops
from support.engines import graph_calls
from support.pictures import make_photo


@pytest.fixture(scope="session")
def perf_analyzer(made_once):
    def find(folder):
        folder.mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XDG_CACHE_HOME", str(folder))
            (folder / "found").symlink_to(find_perf_analyzer(None, may_fetch=True, report=print).path)

    return made_once("perf-analyzer", find) / "found"


def bench(perf_analyzer, *flags, run=ops, **options):
    return run("bench", *flags, env={**os.environ, "XDG_CACHE_HOME": str(perf_analyzer.parent)}, **options)


def test_by_concurrency_over_grpc_on_the_users_prompts_and_photos(server, perf_analyzer, tmp_path):
    (tmp_path / "my photos").mkdir()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] = (48.0, 51.0, 30.0)
    make_photo(40, 24).save(tmp_path / "my photos/a.JPG", exif=exif)
    make_photo(24, 56).save(tmp_path / "my photos/b.png")
    (tmp_path / "my photos/._a.JPG").write_bytes(b"not a photo")
    (tmp_path / "prompts.csv").write_text('prompt,seed\n"a ""red"" é",1\nblue,\ngreen,3\n', encoding="utf-8")
    (tmp_path / "bench").mkdir()
    photos = sum(graph_calls(server, "sd_vae_encoder"))
    flags = ("--prompts", "prompts.csv", "--photos", "my photos", "--steps", 4, "--concurrency", "1,3", "--requests", 9)
    table = bench(perf_analyzer, *flags, "--url", server.url("grpc"), cwd=tmp_path).stdout

    assert [line.split()[:2] for line in table.splitlines()[1:]] == [["1", "caller"], ["3", "callers"]]
    assert sum(graph_calls(server, "sd_vae_encoder")) == photos + 1 + 2 * 9
    report = json.loads((tmp_path / "bench-2/results.json").read_text())
    assert report["inputs"] == 3 and [level["requests"] for level in report["levels"]] == [9, 9]
    for level in report["levels"]:
        assert level["pictures_a_minute"] > 0 and 0 < level["latency"]["p50"] <= level["latency"]["p99"]
    assert Image.open(tmp_path / "bench-2/plot.png").width > 500

    # Of the photos, only their upright sizes are kept.
    rows = json.loads((tmp_path / "bench-2/input.json").read_text())["data"]
    kept = [Image.open(io.BytesIO(base64.b64decode(row["init_image"][0]))) for row in rows]
    assert [photo.size for photo in kept] == [(24, 40), (24, 56), (24, 40)]
    assert all(len(photo.getcolors()) == 1 and not photo.getexif() for photo in kept)

    # The line that it records works as it stands.
    bare = shlex.split(report["levels"][0]["command"])[1:]
    bare[bare.index("--input-data") + 1] = tmp_path / "bench-2/input.json"
    assert "Throughput" in find_perf_analyzer(perf_analyzer, False, print).run(*bare).stdout


def test_a_run_that_is_killed_leaves_no_photo_behind(server, tmp_path):
    """What stands in for perf_analyzer copies its input to its export, as the real one does, and kills `ops`."""
    binary, photo, scratch = tmp_path / "perf_analyzer", tmp_path / "a.jpg", tmp_path / "scratch"
    binary.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && echo Perf Analyzer Version 1 && exit\n'
        'for last; do [ "$before" = --input-data ] && input=$last; before=$last; done\n'
        'grep init_image "$input" > "$last" && kill -KILL $PPID\n'
    )
    binary.chmod(0o755)
    make_photo(40, 24).save(photo)
    scratch.mkdir()
    flags = ("--perf-analyzer", binary, "--image", photo, "--steps", 2, "--url", server.url("http"))
    ops("bench", *flags, status=-9, cwd=scratch, env={**os.environ, "TMPDIR": str(scratch)})
    left = [path for path in scratch.rglob("*") if path.is_file() and not path.is_symlink()]
    assert left == [scratch / "bench/input.json"]
    assert base64.b64encode(photo.read_bytes())[-100:] not in left[0].read_bytes()


def test_a_level_that_the_server_refuses(paced, perf_analyzer, tmp_path):
    flags = ("--size", "32x32", "--steps", 20, "--concurrency", 32, "--requests", 32, "--json", "-o", tmp_path)
    result = bench(perf_analyzer, *flags, "--url", paced.url("http"), status=1)
    assert "retry after" in json.loads(result.stdout)["levels"][0]["refused"]
    assert "[reason=" not in result.stdout
    assert "refused at every level" in result.stderr


def test_by_rate_over_http(server, perf_analyzer, tmp_path):
    flags = ("--rate", "50/min", "--requests", 2, "--steps", 2, "--json", "-o", tmp_path, "--url", server.url("http"))
    [level] = json.loads(bench(perf_analyzer, *flags).stdout)["levels"]
    assert (level["rate_a_minute"], level["requests"], level["refused"]) == (50, 2, None)
    assert "poisson" in level["command"]
    assert "steps must be" in bench(perf_analyzer, *flags, "--steps", 0, run=error_of, status=2)


def test_a_binary_that_is_not_perf_analyzer(tmp_path):
    (tmp_path / "placeholder").write_text("#!/bin/sh\necho 'libb64.so.0d: cannot open shared object file'")
    (tmp_path / "placeholder").chmod(0o755)
    assert "libb64" in error_of("bench", "--perf-analyzer", tmp_path / "placeholder")


def test_wrong_calls(tmp_path):
    assert "either --concurrency or --rate" in error_of("bench", "--concurrency", 1, "--rate", "1/s", status=2)
    assert "holds no photos" in error_of("bench", "--photos", tmp_path, status=2)


def test_levels_as_people_write_them():
    assert parse_rates("10, 20,0.5/s") == [600, 1200, 30]
    assert parse_rates("40/min,1/s") == [40, 60]
    assert parse_concurrency("1, 2 4") == [Level(concurrency=1), Level(concurrency=2), Level(concurrency=4)]
    for wrong in ("", "40", "0/s", "-1/s", "1/day", "nan/s", "1/s,"):
        with pytest.raises(ValueError, match="40/min"):
            parse_rates(wrong)
    for wrong in ("", "0", "1.5", "99999", "²"):
        with pytest.raises(ValueError, match="1,2,4"):
            parse_concurrency(wrong)
