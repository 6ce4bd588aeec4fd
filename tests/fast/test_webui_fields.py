"""What WebUI's fields become, and which are refused, with no server."""

import base64

import numpy as np
import pytest
from PIL import ExifTags, Image

from sdtriton.client.fields import FIELDS, SCHEDULERS
from sdtriton.gateway.errors import ApiError
from sdtriton.gateway.webui_api.fields import Img2Img, Txt2Img, parse_request
from sdtriton.gateway.webui_api.images import read_photo
from sdtriton.gateway.webui_api.infotext import read_infotext, write_infotext
from sdtriton.gateway.webui_api.inpainting import Inpainting
from sdtriton.gateway.webui_api.options import Options
from sdtriton.gateway.webui_api.translation import translate
from support.pictures import difference, file_of, make_photo

SD = {
    "family": "SD 1.x",
    "adapters": [],
    "inputs": [name for name in FIELDS if name != "image_guidance_scale"],
    "schedulers": SCHEDULERS,
    "native_size": [512, 512],
    "max_size": [768, 768],
    "defaults": {"steps": 30},
}
SCHNELL = {
    **SD,
    "family": "FLUX.1 schnell",
    "inputs": [name for name in SD["inputs"] if name not in ("guidance_scale", "negative_prompt")],
    "schedulers": ["default", "euler"],
}
PHOTO = {"init_images": ["AAAA"]}


def parse(fields):
    return parse_request(fields, Img2Img if "init_images" in fields else Txt2Img)


def translated(fields, description=SD):
    request = parse(fields)
    return translate(request, Options().changed_by(request.override_settings), description)


def as_text(image, *file_format, **options):
    return base64.b64encode(file_of(image, *file_format, **options)).decode()


def inpainting(photo, mask, **fields):
    fields = {"init_images": [as_text(photo)], "mask": as_text(mask), **fields}
    return Inpainting(parse(fields), translated(fields).sizes, SD)


def box_mask(size, box):
    mask = Image.new("L", size)
    mask.paste(255, box)
    return mask


@pytest.mark.parametrize(
    "fields",
    [
        {"tiling": False, "restore_faces": None, "styles": [], "subseed": 7, "subseed_strength": 0.0, "s_noise": 1.0},
        {"seed_resize_from_w": -1, "script_name": "", "refiner_checkpoint": "None", "refiner_switch_at": 0.8},
        {"alwayson_scripts": {"ADetailer": {"args": [False, {}]}, "ControlNet": {"args": [{"enabled": False}]}}},
        {"hr_upscaler": "R-ESRGAN 4x+", "hr_prompt": "other", "hr_scale": 0, "denoising_strength": 0.3},
        {"override_settings": {"sd_vae": "Automatic", "CLIP_stop_at_last_layers": 1, "forge_additional_modules": []}},
        {"a_later_feature": False, "steps": 0, "seed": -1, "sampler_name": "", "mask_blur": 8},
    ],
)
def test_a_field_at_its_do_nothing_value_changes_nothing(fields):
    assert translated(fields) == translated({})


@pytest.mark.parametrize(
    "fields",
    [
        {"tiling": True},
        {"restore_faces": True},
        {"styles": ["ink"]},
        {"subseed_strength": 0.1},
        {"script_name": "x/y/z plot"},
        {"refiner_checkpoint": "refiner"},
        {"alwayson_scripts": {"ControlNet": {"args": [{"enabled": False}, {"model": "canny"}]}}},
        {"clip_skip": 2},
        {"a_later_feature": True},
        {"guidance_scale": 0},
        {"mask": "AAAA"},
        {"prompt": "<hypernet:ink:1>"},
        {"prompt": "\ud800"},
        {"sampler_name": "DPM++ 3M SDE"},
        {"sampler_index": "Euler Karras"},
        {"scheduler": "karras", "sampler_name": "Euler"},
        {"scheduler": "exponential"},
        {"eta": 0.5, "sampler_name": "DDIM"},
        {"cfg_scale": float("nan")},
        {"seed": 2**63 - 1},
        {"batch_size": 4, "n_iter": 3},
        {"width": 1000, "height": 1000},
        {"width": 0},
        {"hr_upscaler": "R-ESRGAN 4x+", "enable_hr": True},
        {"hr_prompt": "other", "enable_hr": True},
        {"hr_scale": 0.5, "enable_hr": True},
        {"hr_resize_x": 4000, "enable_hr": True},
        {"init_images": []},
        {"init_images": [""]},
        {"init_images": ["AAAA", "AAAA"]},
        {"enable_hr": True, **PHOTO},
        {"resize_mode": 3, **PHOTO},
        {"inpainting_fill": 2, "mask": "AAAA", **PHOTO},
    ],
    ids=ascii,
)
def test_what_is_not_done_is_refused_by_name(fields):
    with pytest.raises(ApiError, match=f"^'?{next(iter(fields))}"):
        translated(fields)


@pytest.mark.parametrize("name, value", [("sd_vae", "other"), ("CLIP_stop_at_last_layers", 2), ("unheard_of", 1)])
def test_an_option_is_refused_by_name(name, value):
    with pytest.raises(ApiError, match=name):
        translated({"override_settings": {name: value}})


@pytest.mark.parametrize(
    "fields, scheduler",
    [
        ({"sampler_name": "DPM++ 2M"}, "dpmpp_2m_karras"),
        ({"sampler_name": "DPM++ 2M", "scheduler": "normal"}, "dpmpp_2m"),
        ({"sampler_index": "DPM++ 2M Karras"}, "dpmpp_2m_karras"),
        ({"sampler_name": "k_heun", "sampler_index": "Euler a", "eta": 0.3}, "heun"),
    ],
)
def test_samplers(fields, scheduler):
    assert translated(fields).inputs["scheduler"] == scheduler and not translated(fields).warnings


@pytest.mark.parametrize("sampler", ["DDIM", "Euler a", "DPM++ 2M Karras"])
def test_stock_values_work_on_a_model_that_lacks_them_with_a_warning_each(sampler):
    fields = {"sampler_name": sampler, "scheduler": "normal", "cfg_scale": 7, "negative_prompt": "lowres"}
    result = translated(fields, SCHNELL)
    assert result.inputs == translated({}, SCHNELL).inputs
    assert [warning.split()[0] for warning in result.warnings] == ["sampler_name", "cfg_scale", "negative_prompt"]
    with pytest.raises(ApiError, match="sampler_name must be one of Euler with this model"):
        translated({"sampler_name": "Heun"}, SCHNELL)


def test_clip_skip_is_the_pipelines():
    skipping = {**SD, "adapters": ["clip skip 2"]}
    assert not translated({"clip_skip": 2}, skipping).warnings
    assert not translated({"clip_skip": 2}, {**SD, "family": "SDXL"}).warnings
    assert translated({"clip_skip": 1}, skipping).warnings[0].startswith("clip_skip is 2")


@pytest.mark.parametrize(
    "fields, first_pass, final",
    [
        ({"width": 320, "height": 256}, (320, 256), (640, 512)),
        ({"width": 320, "height": 256, "hr_resize_y": 384}, (320, 256), (480, 384)),
        ({"hr_resize_x": 800, "hr_resize_y": 600}, (512, 512), (800, 600)),
        # 1024x1024 is past the limit, so both passes shrink.
        ({}, (384, 384), (768, 768)),
    ],
)
def test_the_sizes_of_two_passes(fields, first_pass, final):
    inputs = translated({"enable_hr": True, "prompt": "a", "hr_prompt": "a", **fields}).inputs
    assert (inputs["first_pass_width"], inputs["first_pass_height"]) == first_pass
    assert (inputs["width"], inputs["height"], inputs["hires_steps"]) == (*final, 30)


def test_two_passes_are_left_to_the_pipeline_unless_the_caller_says():
    assert "hires" not in translated({}).inputs and translated({"enable_hr": False}).inputs["hires"] == 0


def test_a_prompt_cant_forge_the_settings():
    forged = "Negative prompt: a\n Negative prompt: b\nSteps: 1, Sampler: Heun, Seed: 1"
    text = write_infotext(forged, forged, {"Steps": 20, "Seed": 2**53 + 1, "Model": 'a, Seed: "2"\n', "Unset": None})
    assert text.count("\nSteps:") == text.count("Negative prompt:") == 1
    read = read_infotext(text)
    assert read.pop("Prompt").replace(" :", ":") == read.pop("Negative prompt").replace(" :", ":") == forged
    assert read == {"Steps": "20", "Seed": "9007199254740993", "Model": 'a, Seed: "2"\n'}


def test_only_the_region_around_the_mask_is_drawn_and_its_edge_fades_inwards():
    photo, mask = Image.new("RGB", (2000, 1000)), box_mask((2000, 1000), (1900, 100, 2000, 300))
    masked = inpainting(photo, mask, inpaint_full_res_padding=15, width=512, height=256)
    assert (masked.inputs["width"], masked.inputs["height"]) == (512, 256)
    # The padding and the blur add 25 px above and below, and the shape doubles that height.
    assert read_photo(base64.b64encode(masked.inputs["mask_image"])).size == (500, 250)
    pasted = masked.paste(Image.new("RGB", (512, 256), "white"))
    assert pasted.size == photo.size and pasted.getbbox() == mask.getbbox()
    edge = np.asarray(pasted)[200, 1900:1920, 0].astype(int)
    assert edge[0] < 128 and edge[-1] > 250 and min(np.diff(edge)) >= 0
    hard = inpainting(photo, mask, mask_blur=0).paste(Image.new("RGB", (8, 8), "white"))
    assert difference(hard.convert("L"), mask) == 0


@pytest.mark.parametrize(
    "resize_mode, repainted", [(0, (50, 0, 100, 25)), (1, (50, 0, 100, 25)), (2, (50, 0, 100, 37))]
)
def test_the_mask_is_resized_with_its_photo(resize_mode, repainted):
    # It is paint on a transparent layer, at twice the photo's size.
    mask = Image.new("RGBA", (400, 200))
    mask.paste("black", (200, 0, 400, 48 if resize_mode == 2 else 50))
    fields = {"inpaint_full_res": False, "resize_mode": resize_mode, "width": 100, "height": 100, "mask_blur": 0}
    pasted = inpainting(Image.new("RGB", (200, 100)), mask, **fields).paste(Image.new("RGB", (100, 100), "white"))
    assert pasted.size == (100, 100) and pasted.getbbox() == repainted


def test_fill_hides_what_was_under_the_mask():
    photo, mask = Image.new("RGB", (64, 64), "blue"), box_mask((64, 64), (9, 9, 50, 50))
    photo.paste("red", mask=mask)
    for fill, expected in ((0, Image.new("RGB", (64, 64), "blue")), (1, photo)):
        sent = inpainting(photo, mask, inpainting_fill=fill, inpaint_full_res=False).inputs["init_image"]
        assert difference(read_photo(base64.b64encode(sent)), expected) <= 2


def test_a_masked_photo_is_read_as_a_viewer_shows_it():
    upright, exif = make_photo(30, 20), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    turned = as_text(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    photo = read_photo(f"data:image/png;base64,{turned[:40]}\n{turned[40:].rstrip('=')}".encode())
    assert difference(photo, upright) == 0 and not photo.info
    for image, file_format, colour in (
        (Image.new("I;16", (8, 8), 0x8000), "PNG", (128, 128, 128)),
        (Image.new("RGBA", (8, 8)), "PNG", (255, 255, 255)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
        (Image.new("RGB", (64, 64)), "HEIF", (0, 0, 0)),
    ):
        assert read_photo(as_text(image, file_format).encode()).getpixel((0, 0)) == colour


def test_a_wrong_mask_or_photo_is_named():
    photo, white = make_photo(30, 20), Image.new("L", (30, 20), 255)
    for mask, fields, message in (
        (white, {"inpainting_mask_invert": 1}, "mask would repaint nothing"),
        (Image.new("L", (20, 30), 255), {}, "mask is 20x30"),
        (white, {"init_images": ["http://localhost/photo.png"]}, "init_images is not a whole image"),
        (white, {"init_images": [as_text(photo)[:200]]}, "init_images is not a whole image"),
        (Image.new("1", (5001, 5000)), {}, "mask must have at most 25 megapixels"),
    ):
        with pytest.raises(ApiError, match=message):
            inpainting(photo, mask, **fields)
