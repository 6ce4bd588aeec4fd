"""The official SDK, unchanged but for `base_url`, against real Triton."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from PIL import Image, ImageOps

from sdtriton.client import Client
from sdtriton.export.demo.reading import see
from support.engines import STEP_SECONDS
from support.gateway import PROMPT, sdk
from support.load import MAX_WAIT, SMALL, open_url, stalled, start_job, wait_until
from support.pictures import TOLERANCE, difference, file_of, make_mask, make_photo
from support.stock import open_base64

PHOTO, MASK = make_photo(72, 56), make_mask(72, 56)
SETTINGS = {"seed": 3, "steps": 4}
# The paced server takes such a job only when it is idle, and none beside it.
FILLING_STEPS = int(MAX_WAIT / STEP_SECONDS)


def with_holes(picture):
    holed = picture.convert("RGBA")
    holed.putalpha(ImageOps.invert(MASK))
    return holed


@pytest.fixture
def images(server):
    with sdk(server) as connected:
        yield connected.images


def test_it_generates_what_diffusers_does(images, oracle):
    answer = images.generate(prompt=PROMPT, n=3, size="72x56", extra_body=SETTINGS)
    assert (answer.size, answer.output_format, answer.model) == ("72x56", "png", "sd")
    for seed, picture in zip((3, 4, 5), answer.data, strict=True):
        assert picture.info["seed"] == seed
        assert (
            difference(open_base64(picture.b64_json), oracle.draw(PROMPT, seed=seed, steps=4, width=72, height=56))
            <= TOLERANCE
        )


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp"])
def test_a_link_to_each_format(images, kind):
    [picture] = images.generate(prompt=PROMPT, output_format=kind, response_format="url").data
    with open_url(picture.url) as response:
        assert response.headers["Content-Type"] == f"image/{kind}"
        image = Image.open(io.BytesIO(response.read()))
    assert image.format == kind.upper() and see(image) == ("red", "circle", "blue")


def test_what_clients_send_by_habit(images):
    habits = {"size": "auto", "quality": "high", "user": "someone", "extra_body": SETTINGS}
    [picture] = images.generate(prompt="", model="gpt-image-1", moderation="low", background="auto", **habits).data
    assert open_base64(picture.b64_json).size == (64, 64)
    assert images.generate(prompt="", model="dall-e-3", style="vivid", **habits).data[0].url
    assert images.generate(prompt=PROMPT, model="dall-e-3", size="1024x1024", extra_body=SETTINGS).size == "1024x1024"


def test_models(server):
    with sdk(server) as connected:
        assert [model.id for model in connected.models.list()] == ["sd", "tiny"]
        assert connected.models.retrieve("sd").details["native_size"] == [64, 64]
        assert connected.images.generate(prompt="", model="tiny", size="16x16", extra_body=SETTINGS).model == "tiny"
        with pytest.raises(openai.NotFoundError, match="it has: sd, tiny"):
            connected.images.generate(prompt="", model="flux")


@pytest.mark.parametrize(
    "mask",
    [
        with_holes(PHOTO),
        with_holes(MASK).convert("LA"),
        with_holes(Image.new("RGB", MASK.size)).quantize(),
        MASK.convert("RGBA"),
    ],
)
def test_a_masks_holes_are_repainted_or_with_none_its_white(images, client, mask):
    [picture] = images.edit(image=file_of(PHOTO), mask=file_of(mask), prompt=PROMPT, extra_body=SETTINGS).data
    expected = client.generate(PROMPT, init_image=PHOTO, mask_image=MASK, **SETTINGS).image
    assert difference(open_base64(picture.b64_json), expected) <= TOLERANCE < difference(expected, PHOTO)


def test_a_photo_with_holes_is_its_own_mask_and_is_read_upright(images):
    exif = Image.Exif()
    exif[274] = 6
    file = file_of(with_holes(PHOTO).transpose(Image.Transpose.ROTATE_90), exif=exif)
    [picture] = images.edit(image=file, prompt=PROMPT, extra_body=SETTINGS).data
    is_changed = (np.asarray(open_base64(picture.b64_json)) != np.asarray(PHOTO)).any(axis=2)
    assert (is_changed == (np.asarray(MASK) > 0)).all()
    assert picture.info["strength"] == 1 and "only that part" in picture.info["warnings"][0]


def test_an_opaque_photo_is_redrawn_whole_however_it_is_sent(images, client):
    file, expected = file_of(PHOTO.convert("RGBA")), client.generate(PROMPT, init_image=PHOTO, **SETTINGS).image
    data_url = f"data:image/png;base64,{base64.b64encode(file).decode()}"
    for photo in ({"image": file}, {"image": [('é ".png', file)]}, {"images": [{"image_url": data_url}]}):
        [picture] = images.edit(prompt=PROMPT, extra_body=SETTINGS, **photo).data
        assert difference(open_base64(picture.b64_json), expected) <= TOLERANCE
    with pytest.raises(openai.BadRequestError, match="mask has no white"):
        images.edit(prompt=PROMPT, image=file, mask=file_of(Image.new("RGBA", PHOTO.size, "black")))


def test_it_streams(images):
    events = list(images.generate(prompt=PROMPT, n=2, stream=True))
    assert [event.type for event in events] == ["image_generation.completed"] * 2
    assert all(see(open_base64(event.b64_json)) == ("red", "circle", "blue") for event in events)
    [event] = images.edit(image=file_of(PHOTO), prompt=PROMPT, stream=True, extra_body=SETTINGS)
    assert (event.type, event.size, event.usage.total_tokens) == ("image_edit.completed", "72x56", 0)
    with pytest.raises(openai.BadRequestError, match="image is not an image"):
        images.edit(image=b"\0words", prompt=PROMPT, stream=True)


def test_it_comes_back_after_a_429(paced):
    statuses = []
    watched = openai.DefaultHttpxClient(event_hooks={"response": [lambda answer: statuses.append(answer.status_code)]})
    order = {"prompt": PROMPT, "extra_body": {**SMALL, "steps": 4, "priority": 9}}
    with Client(paced.url("grpc")) as client, ThreadPoolExecutor() as pool:
        with stalled(paced):
            start_job(pool, client, "filling", FILLING_STEPS, "queued denoising")
            for stream in (False, True):
                with pytest.raises(openai.RateLimitError) as refusal:
                    sdk(paced, max_retries=0).images.generate(stream=stream, **order)
                assert 1 <= int(refusal.value.response.headers["Retry-After"]) <= 60
            patient = pool.submit(sdk(paced, http_client=watched).images.generate, **order)
            wait_until(lambda: statuses)
        client.cancel("filling")
        assert open_base64(patient.result().data[0].b64_json).size == (32, 32)
    assert (statuses[0], statuses[-1]) == (429, 200)
