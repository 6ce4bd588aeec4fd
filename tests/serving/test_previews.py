"""Previews, through every way of asking for them."""

import asyncio
import base64
import json
import threading

import pytest

from sdtriton.client import AsyncClient, Client, InvalidRequestError, UnavailableError
from sdtriton.client.result import PREVIEWS_KEPT
from support.engines import graph_calls
from support.gateway import EDITS, GENERATIONS, PROMPT, http, problem_of, sdk
from support.load import SMALL, wait_until
from support.pictures import file_of, make_photo, psnr
from support.stock import open_base64
from support.streams import grpc_events, sse_events

REQUEST = {"seed": 1, "steps": 12, "scheduler": "euler"}
both_protocols = pytest.mark.parametrize("protocol", ["http", "grpc"])


def assert_resembles(preview, picture):
    assert psnr(preview, picture.reduce(picture.width // preview.width)) > 18


@both_protocols
def test_the_client_gets_previews_and_the_same_picture(roomy, protocol):
    previews, progress = [], []
    with Client(roomy.url(protocol)) as client:
        result = client.generate(PROMPT, previews=3, on_preview=previews.append, on_progress=progress.append, **REQUEST)
        assert result.data == client.generate(PROMPT, **REQUEST).data
    assert [(preview.step, preview.steps) for preview in previews] == [(3, 12), (6, 12), (9, 12)]
    assert_resembles(previews[-1].image, result.image)
    assert progress and not result.info["warnings"]


@pytest.mark.parametrize("stream", [sse_events, grpc_events])
def test_the_stream_model_sends_them_only_when_asked(roomy, stream):
    with stream(roomy, prompt=PROMPT, previews=2, output_format="jpeg", **REQUEST) as events:
        *earlier, last = events
    previews = {
        json.loads(each["progress"])["step"]: open_base64(each["preview"]) for each in earlier if "preview" in each
    }
    assert list(previews) == [4, 8] and previews[8].format == "JPEG"
    assert_resembles(previews[8], open_base64(last["image"]))
    with stream(roomy, prompt=PROMPT, steps=4) as events:
        assert not any("preview" in each for each in events)


def test_openais_sdk_gets_partial_images(roomy):
    with sdk(roomy) as openai:
        events = list(openai.images.generate(prompt=PROMPT, n=2, stream=True, partial_images=2, extra_body=REQUEST))
        photo = file_of(make_photo(72, 56))
        *edits, edited = openai.images.edit(
            image=photo, prompt=PROMPT, stream=True, partial_images=1, extra_body=REQUEST
        )
        assert (
            not openai.images.generate(prompt=PROMPT, partial_images=2, extra_body={"steps": 1})
            .data[0]
            .info["warnings"]
        )
    for index in (0, 1):
        *partials, completed = (event for event in events if event.index == index)
        assert [(each.type, each.partial_image_index, each.size, each.output_format) for each in partials] == [
            ("image_generation.partial_image", number, "16x16", "png") for number in (0, 1)
        ]
        assert_resembles(open_base64(partials[1].b64_json), open_base64(completed.b64_json))
    assert [(each.type, each.size) for each in edits] == [("image_edit.partial_image", "18x14")]
    assert edited.type == "image_edit.completed"


def test_wrong_ways_of_asking(roomy):
    with http(roomy) as api:
        assert (
            problem_of(api.post(GENERATIONS, json={"prompt": "", "partial_images": 4}), 400)["param"]
            == "partial_images"
        )
        body = {"prompt": "", "image": base64.b64encode(b"\0words").decode(), "stream": True, "partial_images": 1}
        assert "not an image" in api.post(EDITS, json=body).text
    with Client(roomy.url("grpc")) as client:
        [warning] = client.generate("", steps=1, previews=2).info["warnings"]
    assert warning == "previews has no effect unless the request goes to sd_stream"


@both_protocols
def test_a_streams_errors_keep_their_types(roomy, protocol):
    with Client(roomy.url(protocol), retries=0) as client:
        with pytest.raises(InvalidRequestError, match="previews must be from 0 to 100"):
            client.generate("", previews=101, on_preview=print)
        with pytest.raises(UnavailableError, match="deadline"):
            client.generate("", deadline=0.01, on_preview=print)


def test_a_slow_reader_loses_previews_and_holds_up_nothing(roomy):
    steps, is_first = [], threading.Semaphore()

    def read_slowly(preview):
        steps.append(preview.step)
        if is_first.acquire(blocking=False):
            wait_until(lambda: client.progress("slow")["state"] == "done")
            # A round trip later, so that the stream's last responses have arrived too.
            client.generate("", steps=4, **SMALL)

    with Client(roomy.url("grpc")) as client:
        client.generate(PROMPT, steps=20, previews=20, job_id="slow", on_preview=read_slowly, **SMALL)
    assert len(steps) == 1 + PREVIEWS_KEPT and steps == sorted(steps) and steps[1] > 10


@both_protocols
def test_an_error_in_the_callback_cancels_the_job(roomy, protocol):
    async def watch():
        async with AsyncClient(roomy.url(protocol)) as client:
            with pytest.raises(ZeroDivisionError):
                await client.generate("", steps=200, previews=100, job_id=protocol, on_preview=lambda _: 1 / 0, **SMALL)

    calls = len(graph_calls(roomy, "sd_unet"))
    asyncio.run(watch())
    with Client(roomy.url("grpc")) as client:
        wait_until(lambda: client.progress(protocol)["state"] == "cancelled")
    assert len(graph_calls(roomy, "sd_unet")) < calls + 200
