import asyncio
import socket

import numpy as np
import pytest
from PIL import Image

from sdtriton.client import (
    AsyncClient,
    Client,
    InvalidRequestError,
    PipelineNotFoundError,
    ServerConnectionError,
)
from support.pictures import TOLERANCE, difference, file_of, make_photo

PROMPT = "a red circle on a blue background"


@pytest.fixture(params=["http", "grpc"])
def protocol(request):
    return request.param


def test_blocking_and_async_clients_draw_the_same(server, oracle, protocol):
    async def draw_three():
        async with AsyncClient(server.url(protocol)) as client:
            # The blocking one, inside a running event loop, as in a notebook.
            with Client(server.url(protocol)) as blocking:
                first = blocking.generate(PROMPT, seed=1, steps=4)
            encodings = (None, "base64")
            return first, *await asyncio.gather(
                *(client.generate(PROMPT, seed=1, steps=4, output_encoding=encoding) for encoding in encodings)
            )

    expected = oracle.draw(PROMPT, seed=1, steps=4)
    for result in asyncio.run(draw_three()):
        assert result.data.startswith(b"\x89PNG")
        assert difference(result.image, expected) <= TOLERANCE


def test_a_photo_is_an_image_a_path_or_bytes(client, tmp_path):
    photo, path = make_photo(30, 20), tmp_path / "photo.png"
    photo.save(path)
    for form in (photo, path, str(path), file_of(photo)):
        assert difference(client.generate("", init_image=form, strength=0).image, photo) == 0


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"steps": 0}, "steps must be from 1 to 500"),
        ({"steps": 2.5}, "steps must be of type int"),
        ({"seed": 2**64}, "seed must be from 0"),
        ({"guidance_scale": 1e99}, "guidance_scale must be from 0"),
        ({"negative_prompt": "\udce9"}, "negative_prompt must be UTF-8"),
        ({"stepz": 3}, "stepz is not an input"),
        ({"init_image": "no-such-photo.png"}, "init_image can't be read"),
        ({"init_image": b""}, "init_image is an empty file"),
    ],
)
def test_a_bad_input_is_a_typed_error(server, protocol, settings, words):
    with Client(server.url(protocol)) as client, pytest.raises(InvalidRequestError, match=words):
        client.generate(PROMPT, **settings)


def test_an_unknown_pipeline_lists_the_real_ones(server, protocol):
    with Client(server.url(protocol), "other") as client, pytest.raises(PipelineNotFoundError, match="has: sd, tiny"):
        client.generate(PROMPT)


def test_no_server(protocol):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"{protocol}://127.0.0.1:{unheard.getsockname()[1]}"
        with Client(url) as client, pytest.raises(ServerConnectionError, match="ops serve"):
            client.generate(PROMPT)


def test_the_other_protocols_port(server, protocol):
    url = f"{protocol}://{server.address('gRPC' if protocol == 'http' else 'HTTP')}"
    with Client(url, timeout=30) as client, pytest.raises(ServerConnectionError, match="port"):
        client.generate(PROMPT)


def test_a_timeout(protocol):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"{protocol}://127.0.0.1:{silent.getsockname()[1]}"
        with Client(url, timeout=0.2) as client, pytest.raises(ServerConnectionError, match=r"within 0\.2 s"):
            client.generate(PROMPT)


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://localhost", "http://", "grpc://localhost:port"])
def test_a_bad_url(url):
    with pytest.raises(InvalidRequestError, match="grpc://HOST:PORT"):
        Client(url)


def test_a_closed_client_says_so(server):
    client = Client(server.url("http"))
    client.close()
    with pytest.raises(ServerConnectionError, match="closed"):
        client.generate(PROMPT)


def test_an_answer_past_4_mib(server, protocol):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1024, 1024, 3), dtype=np.uint8))
    with Client(server.url(protocol), "tiny") as client:
        result = client.generate("", init_image=noise, strength=0, width=1024, output_encoding="base64")
    assert len(result.data) * 4 / 3 > 4 * 2**20
    assert difference(result.image, noise) == 0
