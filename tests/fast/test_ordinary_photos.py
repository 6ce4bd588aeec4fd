"""Files that every viewer opens."""

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from sdtriton.client import InvalidRequestError
from sdtriton.pipeline.images import decoders
from sdtriton.pipeline.images.input_image import InputImage
from support.pictures import difference, file_of, make_photo, mean_difference

INIT_IMAGE = make_photo(96, 64)
TURNED = Image.Exif()
TURNED[274] = 6


def read(file):
    return InputImage("init_image", file).decode("white")


def png_with_text(length):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", " " * length, zip=True)
    return file_of(INIT_IMAGE, pnginfo=text)


def test_a_png_with_much_text_or_a_large_profile():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes().ljust(5 * 2**20, b"\0")
    for file in (png_with_text(63 * 2**20), file_of(INIT_IMAGE, icc_profile=profile)):
        assert difference(read(file), INIT_IMAGE) <= 1
    with pytest.raises(InvalidRequestError, match="at most 64 MB of text"):
        read(png_with_text(65 * 2**20))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"exif": TURNED}])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(options):
    noisy = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8))
    file = file_of(noisy, "JPEG", **options)
    for lacking in (1, 2):
        assert difference(read(file[:-lacking]), read(file)) == 0
    at_a_restart = [len(file) - file.rindex(b"\xff\xd1")] if "restart_marker_rows" in options else []
    for lacking in (8, 30, 100, 1000, *at_a_restart):
        with pytest.raises(InvalidRequestError, match="truncated"):
            read(file[:-lacking])


@pytest.mark.parametrize("file_format", ["JPEG", "HEIF"])
@pytest.mark.parametrize(("pixels", "size"), [(100_000, (192, 301)), (20_000, (96, 151))])
def test_a_reduced_photo_is_upright_and_keeps_its_size(monkeypatch, file_format, pixels, size):
    monkeypatch.setattr(decoders, "_MOST_PIXELS_DECODED_WHOLE", pixels)
    upright = make_photo(384, 602)
    photo = InputImage("init_image", file_of(upright.rotate(90, expand=True), file_format, exif=TURNED.tobytes()))
    image = photo.decode("white")
    assert (image.size, photo.upright_size) == (size, upright.size)
    assert mean_difference(image, upright.resize(size)) < 3


def jpeg_that_claims(width, height, **options):
    file = bytearray(file_of(INIT_IMAGE, "JPEG", **options))
    start = file.index(b"\xff\xc2" if options.get("progressive") else b"\xff\xc0") + 5
    file[start : start + 4] = height.to_bytes(2) + width.to_bytes(2)
    return bytes(file)


@pytest.mark.parametrize(
    ("options", "most"),
    [({}, 21_000), ({"progressive": True, "subsampling": 0}, 13_000), ({"progressive": True}, 21_000)],
)
def test_the_most_pixels(options, most):
    assert InputImage("init_image", jpeg_that_claims(most, 10_000, **options)).pixel_count == most * 10_000
    with pytest.raises(InvalidRequestError, match=f"this one is {most + 1}x10000"):
        InputImage("init_image", jpeg_that_claims(most + 1, 10_000, **options))
