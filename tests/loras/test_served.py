"""LoRAs on real Triton, and the commands that manage them."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from sdtriton.client import Client, InvalidRequestError, SdtritonError
from sdtriton.ops.cli import ops as ops_group
from support import engines, stock
from support.commands import error_of, ops, serving
from support.gateway import http
from support.jobs import gateway_here
from support.load import wait_until
from support.loras import LORAS, MIXES, write_lora
from support.pictures import TOLERANCE, difference
from support.stock_triton import stock_triton

pytestmark = pytest.mark.xdist_group("lora-server")

REQUEST = {"prompt": "a red circle", "seed": 3, "steps": 6}


def lora(repository, *arguments):
    """In this process, since starting `ops lora add` takes seconds."""
    result = CliRunner().invoke(ops_group, ["lora", *map(str, arguments), "--repository", str(repository)])
    if result.exception:
        raise result.exception
    return result.stdout


@pytest.fixture(scope="module")
def repository(lora_repository, files, tmp_path_factory):
    folder = shutil.copytree(lora_repository, tmp_path_factory.mktemp("loras") / "models")
    for name in LORAS:
        lora(folder, "add", files / f"{name}.safetensors", "--as", name)
    return folder


@pytest.fixture(scope="module")
def lora_server(repository):
    with serving(repository, "--max-wait", 600, env=engines.wrapped_by(engines.parallel)) as running:
        yield running


@pytest.fixture(scope="module")
def lora_client(lora_server):
    with Client(lora_server.url("grpc"), retries=0) as connected:
        yield connected


def test_the_gateway_lists_them(lora_server):
    with http(lora_server) as api:
        assert {each["id"] for each in api.get("/v1/models/sd/loras").json()["data"]} >= set(LORAS)
        assert api.get("/v1/models/other/loras").status_code == 404


def test_a_key_is_shown_only_its_own(lora_server, tmp_path):
    own = next(iter(LORAS))
    with gateway_here(lora_server.url("grpc"), tmp_path) as gateway:
        api = gateway.add_key("limited", loras=[own, "missing"])
        assert api.get("/v1/models/sd/loras").json()["data"] == [{"id": own}]
        answer = api.post("/v2/models/sd_jobs/generate", json={"action": "loras"})
        assert json.loads(answer.json()["info"]) == {"loras": [own]}


def test_requests_with_different_loras_share_a_batch(lora_client, peft_oracle):
    request = {**REQUEST, "steps": 20}
    with ThreadPoolExecutor(len(MIXES)) as pool:
        results = list(pool.map(lambda mix: lora_client.generate(**request, loras=mix), MIXES))
    assert min(result.info["rows_a_call"] for result in results) > 2
    for result, mix in zip(results, MIXES, strict=True):
        assert difference(result.image, peft_oracle.draw(**request, loras=mix)) <= TOLERANCE
    assert [result.info["loras"] for result in results[:3]] == ["style:1", "locon:0.6", ""]


def test_through_the_other_apis(lora_server, lora_client):
    expected = lora_client.generate(**REQUEST, loras="style:0.5").image
    tagged = {**REQUEST, "prompt": "a red circle<lora:style:0.5>", "prompt_syntax": "a1111"}
    assert (
        difference(stock.open_base64(stock.outputs_of(stock.post_json(lora_server, **tagged)[1])["image"]), expected)
        == 0
    )
    body = {**REQUEST, "loras": "style:0.5", "response_format": "b64_json"}
    with http(lora_server) as gateway:
        answer = gateway.post("/v1/images/generations", json=body)
        assert difference(stock.open_base64(answer.json()["data"][0]["b64_json"]), expected) == 0
        unknown = gateway.post("/v1/images/generations", json={**body, "loras": "stile"})
    assert (unknown.status_code, unknown.json()["error"]["param"]) == (400, "loras")
    assert stock.post_json(lora_server, prompt="", loras="stile", strength=0.0)[0] == 400
    assert lora_client.status()["pipelines"]["sd"]["lora_rank"] == 16


@pytest.mark.slow
def test_stock_triton_applies_them(repository, peft_oracle, tmp_path):
    with stock_triton(repository, tmp_path) as server, Client(server.url("grpc")) as client:
        for mix in MIXES:
            picture = client.generate(**REQUEST, loras=mix).image
            assert difference(picture, peft_oracle.draw(**REQUEST, loras=mix)) <= TOLERANCE


def test_a_pipeline_without_lora_rank_says_how_to_get_one(demo_repository, files):
    message = error_of("lora", "add", files / "style.safetensors", "--as", "a", "--repository", demo_repository)
    assert "export it again with --lora-rank" in message


def test_loras_come_and_go_under_load(repository, lora_server, lora_client, files, peft_oracle):
    """A name is swapped between two files while callers use it. Each gets one file's picture or the other's, whole."""
    pictures = [peft_oracle.draw(**REQUEST, loras=name) for name in ("style", "locon")]
    processes, is_over = lora_server.descendants(), threading.Event()

    def which(result):
        return [difference(result.image, each) <= TOLERANCE for each in pictures].index(True)

    def keep_calling():
        seen = set()
        while not is_over.is_set():
            seen.add(which(lora_client.generate(**REQUEST, loras="swapped")))
        return seen

    with pytest.raises(InvalidRequestError, match="no such LoRA"):
        lora_client.generate(**REQUEST, loras="swapped")
    lora(repository, "add", files / "style.safetensors", "--as", "swapped")
    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(keep_calling) for _ in range(3)]
        try:
            for turn in (1, 0, 1, 0):
                lora(
                    repository, "add", files / f"{('style', 'locon')[turn]}.safetensors", "--as", "swapped", "--replace"
                )
                assert which(lora_client.generate(**REQUEST, loras="swapped")) == turn
        finally:
            is_over.set()
        assert set.union(*(caller.result() for caller in callers)) == {0, 1}

        long = pool.submit(lora_client.generate, **{**REQUEST, "steps": 40}, loras="swapped", job_id="long")
        wait_until(lambda: lora_client.progress("long")["state"] == "denoising")
        lora(repository, "remove", "swapped")
        with pytest.raises(InvalidRequestError, match="no such LoRA"):
            lora_client.generate(**REQUEST, loras="swapped")
        assert difference(long.result().image, peft_oracle.draw(**{**REQUEST, "steps": 40}, loras="style")) <= TOLERANCE
    assert lora_server.descendants() == processes


def test_the_commands(lora_repository, files, oracle, tmp_path):
    repository, style = shutil.copytree(lora_repository, tmp_path / "models"), files / "style.safetensors"
    assert "rank 4" in ops("lora", "add", style, "--as", "My_Style-v1.0", "--repository", repository).stdout
    large = write_lora(oracle.pipeline, tmp_path / "large.safetensors", 17, ["fc1"])
    for arguments, words in (
        (("add", files / "locon.safetensors", "--as", "My_Style-v1.0"), "already; pass another --as, or --replace"),
        (("add", large, "--as", "large"), "takes at most 16; export it again with --lora-rank 17"),
        (("remove", "absent"), "no LoRA called absent"),
    ):
        with pytest.raises(SdtritonError, match=words):
            lora(repository, *arguments)
    assert "not a LoRA's name" in error_of("lora", "add", style, "--as", "../a", "--repository", repository, status=2)
    shutil.copyfile(style, repository / ".sdtriton/loras/sd/copied.safetensors")
    added, copied = json.loads(lora(repository, "list", "--json"))
    assert (added["name"], added["rank"], added["source"], added["problem"]) == ("My_Style-v1.0", 4, style.name, None)
    assert "not stored by `ops lora add`" in copied["problem"] and "can't be used" in lora(repository, "list")
    for name in ("copied", "My_Style-v1.0"):
        lora(repository, "remove", name)
    assert list((repository / ".sdtriton/loras/sd").iterdir()) == []
