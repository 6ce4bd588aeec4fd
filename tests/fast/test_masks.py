"""Which pixels a mask repaints, and how a photo and its mask meet a size of another shape."""

import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageOps

from sdtriton.client import InvalidRequestError
from support.pictures import TOLERANCE, difference, file_of, make_mask, make_photo, mean_difference

INIT_IMAGE, MASK = make_photo(72, 56), make_mask(72, 56)
INSIDE = np.asarray(MASK) > 0


def layer(colours, alpha):
    image = colours.convert("RGBA") if isinstance(colours, Image.Image) else Image.new("RGBA", MASK.size, colours)
    image.putalpha(alpha)
    return image


def strip(size, box):
    mask = Image.new("L", size)
    mask.paste(255, box)
    return mask


@pytest.mark.parametrize("mask_format", [None, "openai"])
@pytest.mark.parametrize(
    "mask",
    [
        MASK,
        MASK.convert("1"),
        MASK.convert("RGBA"),
        file_of(MASK.convert("RGB"), "JPEG"),
        layer(INIT_IMAGE, ImageOps.invert(MASK)),
        layer("black", ImageOps.invert(MASK)),
        layer(INIT_IMAGE.convert("L"), ImageOps.invert(MASK)),
        layer((250, 240, 180), ImageOps.invert(MASK)),
        layer("black", ImageOps.invert(MASK)).quantize(),
    ],
    ids=[
        "grey",
        "1 bit",
        "opaque RGBA",
        "JPEG",
        "photo with holes",
        "black with holes",
        "grey photo with holes",
        "pale with holes",
        "palette",
    ],
)
def test_a_mask_is_read_as_the_one_kind_that_it_can_be(demo, mask, mask_format):
    assert (demo.job(init_image=INIT_IMAGE, mask_image=mask, mask_format=mask_format).mask_image == INSIDE).all()


@pytest.mark.parametrize(
    ("mask_format", "is_paint"), [(None, True), ("white", True), ("openai", False), ("alpha", False)]
)
def test_only_white_on_transparent_follows_the_routes_rule(demo, mask_format, is_paint):
    soft = MASK.filter(ImageFilter.GaussianBlur(1))
    corrected = layer("white", MASK)
    corrected.paste("black", (30, 20, 60, 40))
    for mask in (corrected, layer("white", MASK), layer("white", soft), layer(soft, soft)):
        repainted = demo.job(init_image=INIT_IMAGE, mask_image=mask, mask_format=mask_format).mask_image
        assert repainted[15, 20] == is_paint != repainted[50, 65]


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"mask_image": Image.new("1", (5, 5))}, "no white"),
        ({"mask_image": Image.new("RGBA", (5, 5), "black"), "mask_format": "openai"}, "no white"),
        ({"mask_image": MASK.convert("RGBA"), "mask_format": "alpha"}, "no transparency"),
        ({"mask_image": layer("black", MASK), "mask_format": "white"}, "no white"),
        ({"mask_image": INIT_IMAGE, "mask_format": "openai"}, "not black and white"),
        ({"mask_image": strip(INIT_IMAGE.size, (0, 0, 6, 56)), "width": 32, "height": 32}, "resize_mode to pad"),
        ({"mask_image": MASK.transpose(Image.Transpose.ROTATE_90)}, "upright photo is 72x56"),
    ],
)
def test_a_mask_that_would_repaint_nothing_or_the_wrong_part_is_refused(demo, request_, words):
    with pytest.raises(InvalidRequestError, match=f"^mask_image .*{words}"):
        demo.job(init_image=INIT_IMAGE, **request_)


@pytest.mark.parametrize("box", [(25, 0, 32, 64), (0, 33, 64, 34), (33, 33, 36, 36)])
def test_a_stroke_between_the_latents_corners_follows_the_prompt(demo, oracle, box):
    mask = strip((64, 64), box)
    request = {"init_image": Image.new("RGB", (64, 64), "grey"), "mask_image": mask, "seed": 1, "steps": 6}
    prompts = ("a red circle on a red background", "a blue square on a blue background")
    first, second = (demo.draw(prompt, **request) for prompt in prompts)
    inside = np.asarray(mask) > 0
    assert difference(first[~inside], second[~inside]) == 0 < difference(first[inside], second[inside])
    assert difference(first, oracle.draw(prompts[0], **request)) <= TOLERANCE


def test_a_thin_stroke_survives_scaling_down(demo):
    job = demo.job(init_image=make_photo(2560, 2560), mask_image=strip((2560, 2560), (1010, 0, 1013, 2560)), width=64)
    assert np.argwhere(job.mask_image.all(axis=0)).tolist() == [[25]] and job.mask_image.sum() == 64


def test_crop_pad_and_stretch_move_the_mask_with_the_photo(demo):
    photo, mask = make_photo(128, 64), strip((128, 64), (40, 16, 72, 48))

    def fit(mode):
        job = demo.job(init_image=photo, mask_image=mask, width=64, height=64, resize_mode=mode)
        return job.init_image, Image.fromarray(job.mask_image).getbbox()

    for mode in (None, "crop"):
        assert difference(fit(mode)[0], photo.crop((32, 0, 96, 64))) == 0 and fit(mode)[1] == (8, 16, 40, 48)
    stretched, box = fit("stretch")
    assert difference(stretched, photo.resize((64, 64), Image.Resampling.LANCZOS)) == 0 and box == (20, 16, 36, 48)
    padded, box = fit("pad")
    assert difference(padded[16:48], photo.resize((64, 32), Image.Resampling.LANCZOS)) == 0 and box == (20, 24, 36, 40)
    assert (padded[:16] == padded[16]).all()


@pytest.mark.parametrize(("width", "is_whole"), [(105, True), (106, False)])
def test_up_to_5_percent_of_difference_nothing_is_cut_off(demo, width, is_whole):
    photo = make_photo(width, 100)
    fitted = demo.job(init_image=photo, width=100, height=100).init_image
    assert (mean_difference(fitted, photo.resize((100, 100), Image.Resampling.LANCZOS)) == 0) == is_whole
