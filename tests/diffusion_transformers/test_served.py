"""Each diffusion transformer on real Triton, against diffusers."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from sdtriton.client import Client, InvalidRequestError
from support import engines, scripted_hooks, stock
from support.commands import ops_in_process, serving
from support.engines import calls_by_rows
from support.gateway import sdk
from support.load import stalled, wait_until
from support.pictures import TOLERANCE, difference, file_of
from support.stock_triton import stock_triton
from support.tiny_transformers import (
    ARCHITECTURES,
    LONG_PROMPT,
    OTHER_PHOTOS,
    PHOTO,
    SHORT_PROMPT,
    TransformerOracle,
    requests_for,
    tiny_transformer,
    write_peft_lora,
)

pytestmark = pytest.mark.xdist_group("transformers")
REQUEST = {"prompt": SHORT_PROMPT, "seed": 1, "steps": 4, "width": 80, "height": 64}
NAMES = (*ARCHITECTURES, "sd3-without-t5")


@pytest.fixture(
    scope="module", params=["torch", pytest.param("onnxruntime", marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]
)
def repository(request, made_once, tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers")
    for name in NAMES:
        flags = ("--target", "cpu", "--engine", request.param, "--lora-rank", 8, "--hooks", scripted_hooks.__file__)
        ops_in_process(
            "export", "--model", tiny_transformer(name, made_once), *flags, "--name", name, "--repository", folder
        )
    return folder


@pytest.fixture(scope="module")
def running(repository):
    with serving(repository, "--max-wait", 10**6, env=engines.wrapped_by(engines.parallel)) as server:
        yield server


@pytest.fixture
def connect(running):
    clients = []
    yield lambda name: clients.append(Client(running.url("grpc"), name)) or clients[-1]
    for each in clients:
        each.close()


def together(server, client, requests):
    """The first step is held until all have arrived."""
    with ThreadPoolExecutor(len(requests)) as pool:
        with stalled(server):
            jobs = [pool.submit(client.generate, **request) for request in requests]
            wait_until(lambda: client.load()["queued"] == len(requests))
        return [job.result() for job in jobs]


@pytest.mark.parametrize("name", NAMES)
def test_each_task_alone_and_in_a_mixed_batch(name, running, connect, made_once):
    client, oracle = connect(name), TransformerOracle(name, tiny_transformer(name, made_once))
    requests = [{**request, "steps": 8} for request in requests_for(name)]
    requests.insert(1, {**requests[0], "prompt": LONG_PROMPT})
    expected = [oracle.draw(**request) for request in requests]
    for request, picture in zip(requests, expected, strict=True):
        assert difference(client.generate(**request).image, picture) <= TOLERANCE, request
    results = together(running, client, requests)
    for request, result, picture in zip(requests, results, expected, strict=True):
        assert difference(result.image, picture) <= TOLERANCE, request
    # The first two have prompts of unlike lengths.
    assert all(result.info["rows_a_call"] > 1 for result in results[:2])


@pytest.mark.parametrize("name", NAMES)
def test_each_picture_of_a_batch_has_its_own_cache(name, running, connect):
    client = connect(name)
    requests = [
        {**REQUEST, "steps": 12, "seed": interval, "cache_interval": interval, "prompt": prompt}
        for interval, prompt in ((3, SHORT_PROMPT), (3, LONG_PROMPT), (2, LONG_PROMPT), (1, SHORT_PROMPT))
    ]
    before = calls_by_rows(running, f"{name}_transformer_cached").total()
    alone = [client.generate(**request).image for request in requests]
    assert calls_by_rows(running, f"{name}_transformer_cached").total() - before == 8 + 8 + 6
    for result, picture in zip(together(running, client, requests), alone, strict=True):
        assert difference(result.image, picture) <= 1
    assert difference(client.generate(**requests[0] | {"cache_interval": 1}).image, alone[0]) > 0


@pytest.mark.parametrize("name", NAMES)
def test_a_lora_changes_only_its_own_request(name, repository, running, connect, made_once, tmp_path):
    client, oracle = connect(name), TransformerOracle(name, tiny_transformer(name, made_once))
    file = write_peft_lora(oracle.pipeline, tmp_path / "style.safetensors")
    ops_in_process("lora", "add", file, "--as", "style", "--name", name, "--repository", repository)
    plain = oracle.draw(**REQUEST)
    oracle.pipeline.load_lora_weights(file, adapter_name="style")
    oracle.pipeline.set_adapters("style", 0.7)
    styled = oracle.draw(**REQUEST)
    without, with_lora = together(running, client, [REQUEST, {**REQUEST, "loras": "style:0.7"}])
    assert difference(without.image, plain) <= TOLERANCE < difference(plain, styled)
    assert difference(with_lora.image, styled) <= TOLERANCE


def test_a_photo_of_any_size_comes_back_at_that_size(connect):
    for name in ARCHITECTURES:
        for size in ((75, 50), (17, 1), (1000, 600)):
            assert connect(name).generate("", init_image=PHOTO.resize(size), steps=2, restore_size=1).image.size == size


def test_hooks_run(connect):
    extra = {"after": "result.image = result.image.resize((5, 7))"}
    assert connect("z-image").generate(**REQUEST, extra=extra).image.size == (5, 7)


def test_what_a_model_cannot_use_is_a_400_that_lists_what_it_can(running, connect):
    with pytest.raises(InvalidRequestError, match=r"scheduler.*default, euler"):
        connect("sd3").generate(**REQUEST, scheduler="dpmpp_2m")
    with sdk(running) as openais, pytest.raises(openai.BadRequestError, match=r"negative_prompt.*init_image") as error:
        openais.images.generate(model="klein", prompt="a", extra_body={"negative_prompt": "blue"})
    assert error.value.param == "negative_prompt"


def test_klein_edits_from_four_photos_on_openais_route(running, made_once):
    photos, settings = [PHOTO, *OTHER_PHOTOS], {"seed": 2, "steps": 3}
    files = [(f"{number}.png", file_of(photo)) for number, photo in enumerate(photos)]
    references = {f"reference_image_{number}": photo for number, photo in enumerate(OTHER_PHOTOS, 2)}
    oracle = TransformerOracle("klein", tiny_transformer("klein", made_once))
    with sdk(running) as openais:
        answer = openais.images.edit(model="klein", prompt=SHORT_PROMPT, image=files, extra_body=settings)
        expected = oracle.draw(SHORT_PROMPT, init_image=PHOTO, **references, **settings)
        assert difference(stock.open_base64(answer.data[0].b64_json), expected) <= TOLERANCE
        with pytest.raises(openai.BadRequestError, match="at most 4 photos, not 5"):
            openais.images.edit(model="klein", prompt="a", image=[*files, files[0]])
        with pytest.raises(openai.BadRequestError) as error:
            openais.images.edit(model="klein", prompt="a", image=[files[0], ("a.png", b"not a picture")])
        assert error.value.param == "image"


@pytest.mark.slow
def test_stock_triton_serves_them(repository, made_once, tmp_path):
    with stock_triton(repository, tmp_path) as server:
        for name in NAMES:
            oracle = TransformerOracle(name, tiny_transformer(name, made_once))
            with Client(server.url("grpc"), name) as client, ThreadPoolExecutor(4) as pool:
                requests = requests_for(name)
                jobs = [pool.submit(client.generate, **request) for request in requests]
                for request, job in zip(requests, jobs, strict=True):
                    assert difference(job.result().image, oracle.draw(**request)) <= TOLERANCE, (name, request)
