"""Edits that come back at their photo's own size: a mask on a photo past the limits, and `restore_size`."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from sdtriton.client import InvalidRequestError, Result
from sdtriton.pipeline.images import decoders
from sdtriton.pipeline.images.input_image import InputImage
from sdtriton.pipeline.images.restoring import region_around, size_of
from sdtriton.pipeline.request.resized_inputs import resize_inputs
from sdtriton.pipeline.request.rows import predict_params
from sdtriton.tuning.search.quality import compare_results
from support.pictures import TOLERANCE, difference, file_of, make_photo, mean_difference

PROMPT = "a red circle on a blue background"
SIZE = (600, 400)
# With noise, so that any scaling would show.
NOISE = np.random.default_rng(0).integers(0, 8, (400, 600, 3), dtype=np.uint8)
PHOTO = Image.fromarray(np.asarray(make_photo(*SIZE)) ^ NOISE)
QUICK = {"steps": 2, "seed": 1}


def mask_of(*boxes, size=SIZE):
    mask = Image.new("L", size)
    for box in boxes:
        mask.paste(255, box)
    return mask


def assert_only_the_mask_changed(picture, photo, mask):
    changed, inside = (picture != np.asarray(photo)).any(axis=2), np.asarray(mask) > 0
    assert not changed[~inside].any() and changed[inside].mean() > 0.95


def test_the_region_is_drawn_as_diffusers_draws_it(demo, oracle):
    mask, region = mask_of((300, 100, 364, 164)), (284, 84, 380, 180)
    picture = demo.draw(PROMPT, init_image=PHOTO, mask_image=mask, seed=1, steps=6)
    expected = oracle.draw(PROMPT, init_image=PHOTO.crop(region), mask_image=mask.crop(region), seed=1, steps=6)
    assert difference(Image.fromarray(picture).crop(region), expected) <= TOLERANCE
    assert_only_the_mask_changed(picture, PHOTO, mask)


@pytest.mark.parametrize(
    "boxes",
    [[(599, 399, 600, 400)], [(0, 0, 9, 9), (590, 390, 600, 400)], [(0, 201, 600, 202)], [(0, 0, *SIZE)]],
    ids=["a pixel", "scattered", "a line", "all"],
)
def test_any_mask_changes_its_own_pixels_and_no_other(demo, boxes):
    mask = mask_of(*boxes)
    assert_only_the_mask_changed(demo.draw(PROMPT, init_image=PHOTO, mask_image=mask, **QUICK), PHOTO, mask)


def test_holes_and_a_smaller_mask_mean_the_same(demo):
    mask = mask_of((100, 0, 300, 400))
    expected = demo.draw(init_image=PHOTO, mask_image=mask, **QUICK)
    holed = Image.merge("RGBA", [*PHOTO.split(), ImageOps.invert(mask)])
    assert_only_the_mask_changed(demo.draw(init_image=holed, mask_format="openai", **QUICK), PHOTO, mask)
    assert difference(demo.draw(init_image=PHOTO, mask_image=mask.reduce(4), **QUICK), expected) == 0


def test_a_phones_jpeg_comes_back_upright_and_whole(demo, monkeypatch):
    monkeypatch.setattr(decoders, "_MOST_PIXELS_DECODED_WHOLE", 100_000)
    exif, mask = Image.Exif(), mask_of((50, 50, 200, 120))
    exif[0x0112] = 6
    file = file_of(PHOTO.rotate(90, expand=True), "JPEG", exif=exif)
    photo = InputImage("init_image", file)
    assert photo.decode("white").size == (300, 200)
    upright = photo.decode("white", is_whole=True)
    assert mean_difference(upright, PHOTO) < 4
    assert_only_the_mask_changed(demo.draw(init_image=file, mask_image=mask, **QUICK), upright, mask)
    assert demo.draw(init_image=file, restore_size=1, **QUICK).shape == (400, 600, 3)


def test_the_control_image_is_cut_with_the_photo(demo):
    architecture = replace(demo.manifest.architecture, has_controlnet=True)
    controlled = replace(demo, manifest=replace(demo.manifest, architecture=architecture))
    photo = make_photo(*SIZE)
    job = controlled.job(init_image=photo, control_image=photo.reduce(2), mask_image=mask_of((400, 50, 550, 150)))
    assert difference(job.control_image, job.init_image) <= 3


@pytest.mark.parametrize("request_", [{"mask_image": mask_of((9, 9, 500, 300))}, {"restore_size": 1, "width": 32}])
def test_strength_0_returns_the_photo_itself(demo, request_):
    assert difference(demo.draw(init_image=PHOTO, strength=0, **request_), PHOTO) == 0


def test_an_asked_size_still_holds(demo):
    assert demo.draw(init_image=PHOTO, mask_image=mask_of((9, 9, 99, 99)), width=60, **QUICK).shape == (40, 60, 3)


def test_restore_size_scales_the_same_edit_back(demo):
    small = Image.fromarray(demo.draw(PROMPT, init_image=PHOTO, **QUICK))
    restored = demo.draw(PROMPT, init_image=PHOTO, restore_size=1, **QUICK)
    assert difference(restored, small.resize(SIZE, Image.Resampling.LANCZOS)) == 0
    assert demo.job(init_image=PHOTO, restore_size=1).warnings == []
    assert demo.job(restore_size=1).warnings == ["restore_size has no effect without an init_image"]


@pytest.mark.parametrize(("mode", "edited"), [(None, 0), ("pad", 0), ("stretch", 0), ("crop", 100)])
def test_restore_size_puts_each_pixel_back_where_it_was(demo, mode, edited):
    request = {"init_image": PHOTO, "width": 64, "height": 64, "resize_mode": mode, "restore_size": 1}
    values = demo.values(**request)
    images = resize_inputs(values, demo.manifest)
    # As if the model had changed nothing.
    restored = images.restoring.apply(images.arrays["init_image"], values["init_image"], demo.job(**request).params)
    assert mean_difference(restored, PHOTO) < 3
    assert images.restoring.region == (edited, 0, 600 - edited, 400) and bool(images.warnings) == bool(edited)
    mask = mask_of((150, 20, 300, 333))
    assert_only_the_mask_changed(demo.draw(**request, mask_image=mask, **QUICK), PHOTO, mask)


def test_admission_knows_the_size_from_the_header_and_refuses_what_is_too_large(demo):
    def predict(size, **request):
        values = demo.values(init_image=PHOTO, **request)
        values["init_image"].upright_size = size
        return predict_params(values, demo.manifest)

    mask = mask_of((0, 0, 9, 9))
    assert predict((4000, 3000), mask_image=mask).restored_area == 12_000_000
    assert (
        predict((12_000, 9000)).restored_area == predict((12_000, 9000), mask_image=mask, width=64).restored_area == 0
    )
    with pytest.raises(InvalidRequestError, match=r"^init_image must have at most 100 megapixels.*ask for a width"):
        predict((12_000, 9000), mask_image=mask)
    with pytest.raises(InvalidRequestError, match=r"^output_format webp has sides of at most 16,383"):
        predict((17_000, 3000), restore_size=1, output_format="webp")


def test_tuning_judges_only_the_region():
    info, spoilt = {"region": [0, 0, 64, 64], "drawn_size": [64, 64]}, PHOTO.copy()
    spoilt.paste(ImageOps.invert(PHOTO.crop(info["region"])))
    assert compare_results(Result(file_of(spoilt.convert("RGBA")), info), Result(file_of(PHOTO), info)).psnr < 12


@given(st.data(), st.tuples(st.integers(1, 5000), st.integers(1, 5000)))
def test_the_region_holds_the_mask_and_lies_in_the_photo(data, size):
    left, top = (data.draw(st.integers(0, side - 1)) for side in size)
    right, bottom = (data.draw(st.integers(start + 1, side)) for start, side in zip((left, top), size, strict=True))
    region = region_around((left, top, right, bottom), size, (512, 512))
    assert 0 <= region[0] <= left and right <= region[2] <= size[0]
    assert 0 <= region[1] <= top and bottom <= region[3] <= size[1]
    assert all(side >= min(512, whole) for side, whole in zip(size_of(region), size, strict=True))
