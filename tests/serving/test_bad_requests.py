"""A bad request gets a 400 that names the input and the row, and touches no other request."""

import base64
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import pillow_heif
import pytest
from tritonclient.utils import InferenceServerException

from support.engines import graph_calls
from support.pictures import TOLERANCE, difference, file_of, make_photo
from support.stock import infer, post, post_json

pillow_heif.register_heif_opener()
INIT_IMAGE = file_of(make_photo(64, 64))


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + INIT_IMAGE[24:29]
    return INIT_IMAGE[:12] + header + struct.pack(">I", zlib.crc32(header)) + INIT_IMAGE[33:]


def truncated(file_format):
    file = file_of(make_photo(300, 300), file_format)
    return file[: len(file) * 3 // 4]


# The input, its value, and words of the error.
CASES = {
    "long prompt": ("prompt", "a" * 10_001, "10,000 characters"),
    "long negative": ("negative_prompt", "é" * 1_000_000, "10,000 characters"),
    "many tokens": ("prompt", "a " * 4051, "4,050 tokens"),
    "lora tag": ("prompt", "<lora:fur:1>", "in the input loras"),
    "not utf-8": ("prompt", b"caf\xe9", "UTF-8"),
    "nan": ("guidance_scale", float("nan"), "from 0 to 100"),
    "nan strength": ("strength", float("nan"), "from 0 to 1"),
    "infinity": ("guidance_scale", float("inf"), "from 0 to 100"),
    "strength": ("strength", 1.01, "from 0 to 1"),
    "no steps": ("steps", 0, "from 1 to 500"),
    "many steps": ("steps", 2**40, "from 1 to 500"),
    "seed": ("seed", -2, "from 0"),
    "no width": ("width", 0, "from 1 to 256"),
    "tall": ("height", 257, "from 1 to 256"),
    "scheduler": ("scheduler", "Euler a", "euler_a"),
    "format": ("output_format", "gif", "png, jpeg, webp"),
    "encoding": ("output_encoding", "hex", "base64, binary"),
    "mask alone": ("mask_image", INIT_IMAGE, "needs an init_image"),
    "text": ("init_image", "just some words", "not an image"),
    "path": ("init_image", "photos/cat.png", "not an image"),
    "pdf": ("init_image", b"%PDF-1.7\n" + bytes(100), "not an image"),
    "eps": ("init_image", file_of(make_photo(8, 8), "EPS"), "not an image"),
    "empty data url": ("init_image", "data:image/png;base64,", "not an image"),
    "past 60 MB": ("init_image", INIT_IMAGE.ljust(60 * 2**20 + 1, b"\0"), "60 MB"),
    "101 megapixels": ("init_image", png_that_claims(10_100, 10_000), "100 megapixels"),
    "4 gigapixels": ("init_image", png_that_claims(65_000, 65_000), "100 megapixels"),
    "cut base64": ("init_image", base64.b64encode(INIT_IMAGE)[:1000], "truncated"),
    **{
        f"cut {name}": ("init_image", truncated(name), "whole")
        for name in ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "TIFF", "BMP")
    },
}


def with_bad_second_row(name, value):
    return {"prompt": ["", ""], name: [{float: -1.0, int: -1}.get(type(value), ""), value]}


@pytest.mark.parametrize(("protocol", "status"), [("http", "400"), ("grpc", "StatusCode.INVALID_ARGUMENT")])
@pytest.mark.parametrize("case", CASES)
def test_it_is_refused_before_any_graph_runs(server, case, protocol, status):
    name, value, words = CASES[case]
    calls = len(graph_calls(server, "sd_text_encoder"))
    with pytest.raises(InferenceServerException) as caught:
        infer(server, protocol, **with_bad_second_row(name, value))
    assert caught.value.status() == status
    assert f"row 1: {name} " in caught.value.message()
    assert words in caught.value.message()
    assert len(graph_calls(server, "sd_text_encoder")) == calls


def test_batch_mates_do_not_notice(server, client):
    def refused(case):
        with pytest.raises(InferenceServerException):
            infer(server, "grpc", **with_bad_second_row(*CASES[case][:2]))

    expected = client.generate("a circle", seed=1, steps=8).image
    with ThreadPoolExecutor(16) as pool:
        pairs = [(pool.submit(refused, c), pool.submit(client.generate, "a circle", seed=1, steps=8)) for c in CASES]
    for bad, good in pairs:
        bad.result()
        assert difference(good.result().image, expected) <= TOLERANCE


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"prompt": "", "width": 200, "height": 200}, "at most 16,384 pixels"),
        ({"prompt": "", "scheduler": "lcm", "steps": 51}, "from 1 to 50"),
        ({"prompt": "", "strength": float("nan")}, "strength"),
        ({"prompt": "", "steps": "ten"}, "steps"),
        ({"prompt": "", "cfg": 7.5}, "cfg"),
    ],
)
def test_as_plain_json(server, values, words):
    status, body = post_json(server, **values)
    assert status == 400
    assert words in body["error"]


@pytest.mark.parametrize("rows", [0, 9])
def test_too_few_or_too_many_rows(server, rows):
    prompts = {"name": "prompt", "shape": [rows, 1], "datatype": "BYTES", "data": [""] * rows}
    assert post(server, "sd", {"inputs": [prompts]})[0] == 400


def test_the_limits_themselves_are_allowed(client):
    prompt, photo = ("a " * 4050).ljust(10_000, "\u3000"), INIT_IMAGE.ljust(60 * 2**20, b"\0")
    result = client.generate(prompt, init_image=photo, steps=1, guidance_scale=100)
    assert result.image.size == (64, 64)
