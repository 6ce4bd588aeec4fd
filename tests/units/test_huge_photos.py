"""The largest photos that phones save. They take seconds each, so they are not among the fast tests."""

import io
import subprocess
import sys

import pytest
from PIL import Image

from sdtriton.pipeline.images.input_image import InputImage
from support.pictures import file_of, make_photo, mean_difference

INIT_IMAGE = make_photo(96, 64)


@pytest.mark.parametrize(
    ("file_format", "options"),
    [
        ("JPEG", {}),
        pytest.param("JPEG", {"progressive": True}, marks=pytest.mark.slow),
        pytest.param("HEIF", {"tile_size": 512, "enc_params": {"preset": "ultrafast"}}, marks=pytest.mark.slow),
    ],
)
def test_200_megapixels_are_read_in_under_a_gigabyte(file_format, options):
    code = (
        "import re, sys; from sdtriton.pipeline.images.input_image import InputImage\n"
        "image = InputImage('init_image', sys.stdin.buffer.read()).decode('white')\n"
        "image.resize((96, 64)).save(sys.stdout.buffer, 'PNG')\n"
        "sys.stderr.write(re.search(r'VmHWM:\\s+(\\d+)', open('/proc/self/status').read())[1])"
    )
    file = file_of(INIT_IMAGE.resize((16_320, 12_240), Image.Resampling.NEAREST), file_format, **options)
    run = subprocess.run([sys.executable, "-c", code], input=file, capture_output=True, check=True)
    assert int(run.stderr) * 1024 < 10**9 and mean_difference(Image.open(io.BytesIO(run.stdout)), INIT_IMAGE) < 3


def test_108_megapixels_with_no_subsampling():
    file = file_of(INIT_IMAGE.resize((12_000, 9000), Image.Resampling.NEAREST), "JPEG", progressive=True, subsampling=0)
    image = InputImage("init_image", file).decode("white")
    assert (
        image.size == (6000, 4500)
        and mean_difference(image.resize(INIT_IMAGE.size, Image.Resampling.BOX), INIT_IMAGE) < 3
    )
