"""Photos as people send them. At strength 0 the server returns the photo as it read it."""

import io

import numpy as np
import pillow_heif
import png
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from sdtriton.client import InvalidRequestError
from support.pictures import difference, file_of, make_mask, make_photo, mean_difference

pillow_heif.register_heif_opener()
UPRIGHT = make_photo(72, 48)


@pytest.fixture
def read(tiny_client):
    return lambda photo, **settings: tiny_client.generate("", init_image=photo, strength=0, **settings).image


def from_a_phone(image, file_format="JPEG"):
    """Stored on its side, with the tag that stands it up, and with where it was taken."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Make] = "Phone maker"
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] = (51.0, 30.0, 0.0)
    return file_of(image.transpose(Image.Transpose.ROTATE_90), file_format, exif=exif.tobytes(), quality=95)


def profile_with_red_and_blue_swapped():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_turned_photo_is_upright(read, file_format):
    assert mean_difference(read(from_a_phone(UPRIGHT, file_format)), UPRIGHT) < 5


@pytest.mark.parametrize("output_format", ["png", "jpeg", "webp"])
def test_no_metadata_follows_the_photo(client, output_format):
    result = client.generate("", init_image=from_a_phone(UPRIGHT), steps=2, output_format=output_format)
    assert not result.image.getexif()
    assert b"Phone maker" not in result.data


def test_a_mask_drawn_on_the_upright_view_repaints_only_its_area(client):
    photo, mask = from_a_phone(UPRIGHT), make_mask(72, 48)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(photo))))
    picture = np.asarray(client.generate("a white square", init_image=photo, mask_image=mask, seed=1).image)
    repainted = np.asarray(mask) > 0
    assert difference(picture[~repainted], upright[~repainted]) == 0
    assert mean_difference(picture[repainted], upright[repainted]) > 10


def test_a_mask_is_laid_on_black_resized_and_cut_at_128(tiny_client):
    mask = Image.new("RGBA", (400, 10))
    for quarter, colour in enumerate([(255, 255, 255, 0), (127, 127, 127, 255), (128, 128, 128, 255), (255,) * 4]):
        mask.paste(colour, (100 * quarter, 0, 100 * quarter + 100, 10))
    picture = tiny_client.generate("", init_image=UPRIGHT, mask_image=mask, mask_format="white", steps=2, seed=1).image
    changed = (np.asarray(picture) != np.asarray(UPRIGHT)).any(axis=(0, 2))
    assert list(changed[[9, 27, 45, 63]]) == [False, False, True, True]


@pytest.mark.parametrize(
    ("mode", "stored", "file_format", "shown"),
    [
        ("RGBA", (0, 0, 255, 0), "PNG", (255, 255, 255)),
        ("RGBA", (0, 0, 0, 128), "TIFF", (127, 127, 127)),
        ("LA", (0, 51), "PNG", (204, 204, 204)),
        ("L", 90, "JPEG", (90, 90, 90)),
        ("1", 1, "BMP", (255, 255, 255)),
        ("P", (10, 200, 30), "GIF", (10, 200, 30)),
        ("CMYK", (255, 0, 0, 0), "JPEG", (0, 255, 255)),
        ("I;16", 0x4040, "PNG", (64, 64, 64)),
        ("I;16", 0x4040, "TIFF", (64, 64, 64)),
        ("F", 0.2, "TIFF", (51, 51, 51)),
    ],
)
def test_pixel_modes_as_files_and_as_pil_images(read, mode, stored, file_format, shown):
    image = Image.new(mode, (16, 16), stored)
    for photo in (file_of(image, file_format), image):
        assert difference(read(photo), Image.new("RGB", (16, 16), shown)) <= 1


@pytest.mark.parametrize("file_format", ["GIF", "PNG", "WEBP", "MPO", "TIFF", "AVIF"])
def test_of_several_frames_the_first_is_used(read, file_format):
    first, second = Image.new("RGB", (32, 32), "red"), Image.new("RGB", (32, 32), "blue")
    assert mean_difference(read(file_of(first, file_format, save_all=True, append_images=[second])), first) < 3


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_colour_profile_is_honoured(read, file_format):
    stored = Image.new("RGB", (32, 32), (200, 100, 20))
    file = file_of(stored, file_format, icc_profile=profile_with_red_and_blue_swapped(), quality=95)
    for photo in (file, Image.open(io.BytesIO(file))):
        assert difference(read(photo), Image.new("RGB", (32, 32), (20, 100, 200))) <= 4


def test_a_broken_colour_profile_is_only_a_warning(client):
    result = client.generate("", init_image=file_of(UPRIGHT, icc_profile=b"nonsense" * 40), strength=0)
    assert difference(result.image, UPRIGHT) == 0
    assert "colour profile" in result.info["warnings"][0]


def test_a_48_megapixel_photo_is_scaled_down(tiny_client):
    result = tiny_client.generate("", init_image=from_a_phone(make_photo(6000, 8000)), strength=0)
    assert result.image.size == (665, 886)
    assert result.info["warnings"] == ["init_image was scaled down from 6000x8000 to 665x886"]
    assert mean_difference(np.asarray(result.image), np.asarray(make_photo(665, 886))) < 2


def test_a_masked_48_megapixel_photo_keeps_its_size(tiny_client):
    photo = make_photo(6000, 8000)
    request = {"init_image": from_a_phone(photo), "mask_image": make_mask(60, 80), "output_format": "jpeg"}
    result = tiny_client.generate("", steps=1, **request)
    assert result.image.size == (6000, 8000) and result.info["warnings"] == []
    below_the_mask = (0, 7000, 6000, 8000)
    assert mean_difference(result.image.crop(below_the_mask), photo.crop(below_the_mask)) < 2


def test_every_public_picture_works_as_photo_and_as_mask(client, test_data):
    paths = sorted(path for path in (test_data / "images").rglob("*") if path.is_file())
    assert len(paths) > 150
    for path in paths:
        try:
            result = client.generate("", init_image=path, mask_image=path, steps=1, guidance_scale=1)
        except InvalidRequestError as error:
            assert "mask_image has no white" in str(error), path.name
            assert np.asarray(client.generate("", init_image=path, strength=0).image.convert("L")).max() < 128
        else:
            assert result.image.size == (result.info["width"], result.info["height"]), path.name


def test_every_exif_orientation_gives_the_same_landscape(read, test_data):
    pictures = [read(path, width=180) for path in sorted((test_data / "images/exif-orientation").glob("*.jpg"))]
    assert len(pictures) == 9
    # Each has its own digit painted in the middle.
    assert all(mean_difference(picture, pictures[1]) < 3 for picture in pictures)


def test_other_formats_look_as_pillow_shows_them(read, test_data):
    for path in sorted((test_data / "images/formats").iterdir()):
        shown = ImageOps.exif_transpose(Image.open(path))
        profile = shown.info.get("icc_profile")
        alpha = shown.convert("RGBA").getchannel("A")
        if profile:
            shown = shown if shown.mode == "CMYK" else shown.convert("RGB")
            shown = ImageCms.profileToProfile(shown, io.BytesIO(profile), ImageCms.createProfile("sRGB"), 0, "RGB")
        expected = Image.composite(shown.convert("RGB"), Image.new("RGB", shown.size, "white"), alpha)
        picture = read(path)
        assert difference(picture, expected.resize(picture.size, Image.Resampling.LANCZOS)) <= 1, path.name


def test_pngsuite_against_an_independent_decoder(read, test_data):
    for path in sorted((test_data / "images/pngsuite").glob("*.png")):
        # A viewer ignores sBIT, and pypng doesn't.
        chunks = [chunk for chunk in png.Reader(bytes=path.read_bytes()).chunks() if chunk[0] != b"sBIT"]
        png.write_chunks(plain := io.BytesIO(), chunks)
        width, height, rows, info = png.Reader(bytes=plain.getvalue()).asRGBA()
        rgba = np.array(list(rows), dtype=float).reshape(height, width, 4) / (2 ** info["bitdepth"] - 1)
        expected = np.rint(255 * (rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:]))
        assert difference(read(path), expected) <= 2, path.name
