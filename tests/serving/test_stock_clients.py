import base64
import io
import json

import pytest
import tritonclient.http
from PIL import Image

from support.pictures import TOLERANCE, difference, file_of, make_mask, make_photo
from support.stock import infer, open_base64, outputs_of, post_json

PROMPT = "a red circle on a blue background"
both_protocols = pytest.mark.parametrize("protocol", ["http", "grpc"])


def test_the_ensemble_is_as_the_reference_says(server):
    with tritonclient.http.InferenceServerClient(server.address("HTTP")) as triton:
        config = triton.get_model_config("sd")
        batched = {
            model["name"]
            for model in triton.get_inference_statistics()["model_stats"]
            if model["name"].startswith(("sd_", "_workers"))
            and "dynamic_batching" in triton.get_model_config(model["name"])
        }
    assert (config["platform"], config["max_batch_size"]) == ("ensemble", 8)
    assert [tensor["name"] for tensor in config["input"] if not tensor["optional"]] == []
    assert all(tensor["dims"] == [1] for tensor in config["input"] + config["output"])
    assert batched == {"sd_prepare", "_workers-cpu", "sd_finish"}


@both_protocols
def test_a_prompt_is_enough(server, oracle, protocol):
    [(file, info)] = infer(server, protocol, prompt=[PROMPT])
    assert 0 <= info["seed"] < 2**53
    expected = {"width": 64, "height": 64, "steps": 30, "scheduler": "default", "flagged": False, "warnings": []}
    assert expected.items() <= info.items()
    assert list(info["timings"]) == ["prepare", "queue", "denoise", "finish"]
    assert difference(open_base64(file), oracle.draw(PROMPT, seed=info["seed"])) <= TOLERANCE


@both_protocols
def test_each_row_has_its_own_task_and_settings(server, oracle, protocol):
    photo, mask = make_photo(48, 64), make_mask(48, 64)
    rows = infer(
        server,
        protocol,
        prompt=[PROMPT, "", "a green square"],
        init_image=[b"", file_of(photo), file_of(photo)],
        mask_image=[b"", b"", file_of(mask)],
        width=[80, -1, -1],
        steps=[4, 10, -1],
        strength=[-1.0, 0.7, -1.0],
        seed=[1, 2, 3],
        scheduler=["euler_a", "", "unipc"],
        output_encoding=["binary"] * 3,
    )
    expected = [
        oracle.draw(PROMPT, width=80, height=64, steps=4, seed=1, scheduler="euler_a"),
        oracle.draw("", init_image=photo, steps=10, strength=0.7, seed=2),
        oracle.draw("a green square", init_image=photo, mask_image=mask, seed=3, scheduler="unipc"),
    ]
    for (file, _), picture in zip(rows, expected, strict=True):
        assert difference(Image.open(io.BytesIO(file)), picture) <= TOLERANCE


def test_each_of_several_pictures_reports_a_seed_that_makes_it_again(server, client):
    rows = infer(server, "http", prompt=[PROMPT] * 8, steps=[5] * 8, scheduler=["euler_a"] * 8)
    assert len({info["seed"] for _, info in rows}) == 8
    for file, info in rows:
        again = client.generate(PROMPT, steps=5, scheduler="euler_a", seed=info["seed"])
        assert difference(open_base64(file), again.image) <= TOLERANCE


def test_plain_json(server, oracle):
    photo, seed = make_photo(64, 64), 3088633670041979
    encoded = base64.b64encode(file_of(photo)).decode()
    status, body = post_json(server, prompt=PROMPT, init_image=encoded, steps=10, strength=0.9, seed=seed)
    assert status == 200
    outputs = outputs_of(body)
    assert json.loads(outputs["info"])["seed"] == seed
    expected = oracle.draw(PROMPT, init_image=photo, steps=10, strength=0.9, seed=seed)
    assert difference(open_base64(outputs["image"]), expected) <= TOLERANCE


@pytest.mark.parametrize(
    "wrap",
    [
        lambda file: base64.encodebytes(file).decode(),
        lambda file: base64.encodebytes(file).decode().replace("\n", "\r\n"),
        lambda file: base64.b64encode(file).decode().rstrip("="),
        lambda file: base64.urlsafe_b64encode(file).decode(),
        lambda file: "data:image/png;base64," + base64.b64encode(file).decode(),
    ],
    ids=["lines", "crlf", "unpadded", "url-safe", "data-url"],
)
def test_base64_as_people_write_it(server, wrap):
    photo = make_photo(33, 20)
    file = file_of(photo)
    status, body = post_json(server, prompt="", init_image=wrap(file + b"\0" * (4 - len(file) % 3)), strength=0.0)
    assert status == 200
    assert difference(open_base64(outputs_of(body)["image"]), photo) == 0


@pytest.mark.parametrize("file_format", ["png", "jpeg", "webp"])
def test_output_formats(server, file_format):
    [(file, _)] = infer(server, "grpc", prompt=[PROMPT], steps=[1], width=[37], output_format=[file_format])
    picture = open_base64(file)
    assert (picture.format.lower(), picture.size) == (file_format, (37, 64))
