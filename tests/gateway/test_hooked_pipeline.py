"""The gateway in front of a pipeline that has hooks and defaults, and that is then replaced by the worked example."""

import base64
import io
import json
import shutil

import pytest
from PIL import Image, ImageOps
from playwright.sync_api import expect

from support import scripted_hooks
from support.commands import ops, serving
from support.gateway import EDITS, GENERATIONS, PROMPT, http, problem_of, sdk
from support.page import generate, keep_screenshot
from support.pictures import TOLERANCE, difference, file_of, make_photo, psnr
from support.stock import open_base64
from support.torchserve import (
    BASE64,
    HANDLER_RAISED,
    PHOTO,
    PNG,
    call,
    export_example,
    failure_of,
    message_of,
    picture_of,
)

pytestmark = pytest.mark.xdist_group("gateway-hooks")

STORED = {"prompt": PROMPT, "strength": 0.5, "steps": 2}
ECHO = {"after": "result.info['seen'] = request.extra"}


@pytest.fixture(scope="module")
def repository(demo_repository, tmp_path_factory):
    folder = shutil.copytree(demo_repository, tmp_path_factory.mktemp("hooked") / "models")
    flags = [word for name, value in STORED.items() for word in (f"--{name}", value)]
    ops("export", "--model=demo", "--target=cpu", "--repository", folder, "--hooks", scripted_hooks.__file__, *flags)
    return folder


@pytest.fixture(scope="module")
def hooked(repository):
    with serving(repository, "--max-wait", 600) as running:
        yield running


@pytest.fixture
def api(hooked):
    with http(hooked) as connected:
        yield connected


def only_picture(response):
    assert response.status_code == 200, response.text
    [entry] = response.json()["data"]
    picture = open_base64(entry["b64_json"])
    assert response.json()["size"] == "{}x{}".format(*picture.size)
    assert picture.format.lower() == response.json()["output_format"] == entry["url"].rpartition(".")[2]
    return picture, entry["info"]


def test_a_photo_is_enough_on_every_route(hooked, api, oracle):
    response = call(f"{hooked.gateway}/predictions/sd", data=PNG)
    seed = int(response.headers["x-seed"])
    pictures = [
        picture_of(response),
        only_picture(api.post(EDITS, data={"seed": seed}, files={"image": PNG}))[0],
        open_base64(api.post("/v2/models/sd/generate", json={"init_image": BASE64, "seed": seed}).json()["image"]),
    ]
    for picture in pictures:
        assert difference(picture, oracle.draw(**STORED, seed=seed, init_image=PHOTO)) <= TOLERANCE
    rows = {"name": "init_image", "datatype": "BYTES", "shape": [2, 1], "data": [BASE64] * 2}
    assert api.post("/v2/models/sd/infer", json={"inputs": [rows]}).json()["outputs"][0]["shape"] == [2, 1]
    assert "empty" in message_of(call(f"{hooked.gateway}/predictions/sd"))


def test_extra_is_an_object_or_its_text(hooked, api):
    extra = {**ECHO, "n": 50, "nested": {"words": ["é", "b"]}}
    for given in (extra, json.dumps(extra)):
        assert only_picture(api.post(GENERATIONS, json={"extra": given}))[1]["seen"] == extra
        assert json.loads(api.post("/v2/models/sd/generate", json={"extra": given}).json()["info"])["seen"] == extra
    # The SDK writes an edit as a form, whose values are all text.
    edited = sdk(hooked).images.edit(image=("photo.png", PNG), prompt="", extra_body={"extra": extra})
    assert edited.data[0].info["seen"] == {**extra, "n": "50"}
    for wrong in ([1], "[1]", 7, "{"):
        assert problem_of(api.post(GENERATIONS, json={"extra": wrong}), 400)["param"] == "extra"
    for wrong in ({"extra[a]": "1", "extra[a][b]": "2"}, {"extra[a][][b]": "1"}, {"extra": "{}", "extra[a]": "1"}):
        assert problem_of(api.post(EDITS, data=wrong, files={"image": PNG}), 400)["param"] == "extra"


def test_a_handlers_own_fields_reach_the_hooks(hooked):
    url, tell = f"{hooked.gateway}/predictions/sd", "raise InvalidRequestError(repr(request.extra)[:60])"
    fields = {"style": "é", "stepz": 3, "extra": json.dumps({"before": tell})}
    response = call(f"{url}?user=7", files={"data": PNG}, data=fields)
    assert message_of(response).startswith("{'user': '7', 'style': 'é', 'stepz': '3', ")
    assert message_of(call(url, json={"sizes": [1, 2], "before": tell})).startswith("{'sizes': [1, 2], ")


def test_a_hook_that_raises_is_answered_as_a_handler_that_raises(hooked):
    response = call(f"{hooked.gateway}/predictions/sd", files={"data": PNG}, data={"after": "1 / 0"})
    assert failure_of(response) == HANDLER_RAISED and "Traceback" not in response.text


def test_a_warning_stays_one_header(api):
    extra = {"after": "result.info['warnings'] += ['é\\r\\nSet-Cookie: a ' + 'b' * 9000] * 100"}
    response = api.post(GENERATIONS, json={"extra": extra}, headers={"Accept": "image/*"})
    assert picture_of(response) and "set-cookie" not in response.headers
    assert response.headers["x-warning"].startswith(r"\u00e9\r\nSet") and len(response.headers["x-warning"]) < 2000


def test_postprocessing_takes_whatever_a_hook_returns(api):
    def post(fields, **hooks):
        return api.post(GENERATIONS, json={"steps": 1, "extra": hooks, **fields})

    picture, info = only_picture(post({"size": "256x256"}, after="result.image = result.image.crop((0, 0, 90, 9))"))
    assert picture.size == (90, 9) and "not enlarged" in info["warnings"][0]
    picture, info = only_picture(post({"size": "256x256"}, before="request.output_format = 'webp'", **ECHO))
    assert (picture.format, picture.size) == ("WEBP", (256, 256)) and info["seen"]
    compressed = {"output_format": "jpeg", "output_compression": 50}
    picture, _ = only_picture(post(compressed, after="result.image.putalpha(0)"))
    assert picture.getextrema() == ((255, 255),) * 3
    wide = post({**compressed, "output_format": "webp"}, after="result.image = result.image.resize((20000, 2))")
    assert problem_of(wide, 400)["param"] == "output_format"


def test_a_picture_of_many_megabytes(api):
    noise = "result.image = Image.frombytes('RGB', (2000, 1500), os.urandom(9_000_000))"
    response = api.post(GENERATIONS, json={"extra": {"after": noise}})
    file = api.get(response.json()["data"][0]["url"]).content
    assert len(file) > 9_000_000 and file == base64.b64decode(response.json()["data"][0]["b64_json"])


def test_an_edit_at_one_of_openais_sizes_keeps_what_it_must(api):
    photo = Image.effect_noise((256, 256), 60).convert("RGB")
    holed = photo.convert("RGBA")
    holed.paste((0, 0, 0, 0), (10, 10, 40, 40))
    for images in ({"image": photo, "mask": holed}, {"image": holed}):
        files = {name: file_of(image) for name, image in images.items()}
        urls = {name: f"data:image/png;base64,{base64.b64encode(file).decode()}" for name, file in files.items()}
        for body in ({"data": {"size": "256x256"}, "files": files}, {"json": {"size": "256x256", **urls}}):
            picture, _ = only_picture(api.post(EDITS, **body))
            picture.paste(photo.crop((10, 10, 40, 40)), (10, 10))
            assert difference(picture, photo) == 0
    fields = {"size": "1024x1024", "restore_size": 1}
    assert only_picture(api.post(EDITS, data=fields, files={"image": file_of(make_photo(300, 200))}))[0].size == (
        300,
        200,
    )


def test_the_page_leaves_the_defaults_alone(hooked, visit, oracle, tmp_path):
    with visit(hooked) as page:
        expect(page.locator("[name=prompt]")).to_have_attribute("placeholder", PROMPT)
        assert difference(generate(page, seed=1), oracle.draw(PROMPT, seed=1, steps=2)) <= TOLERANCE
        expect(page.locator(".prompt")).to_have_text(PROMPT)
        make_photo(400, 300).save(tmp_path / "photo.png")
        page.set_input_files("#photo-file", tmp_path / "photo.png")
        page.get_by_text("More settings").click()
        page.check("[name=restore_size]")
        extra = json.dumps({"after": "result.image = ImageOps.expand(result.image, 5)"})
        assert generate(page, extra=extra).size == (410, 310)
        keep_screenshot(page, "hooks")


def test_the_worked_example_replaces_it_under_a_new_version(hooked, repository, api, oracle):
    """This comes last, since it changes the server. `test_real_torchserve.py` runs the example's handler too."""
    first = api.get("/v1/models").json()["data"][0]["version"]
    export_example(repository, "--name", "sd")
    ops("deploy", "reload", "--repository", repository)
    model = api.get("/v1/models/sd").json()
    assert model["version"] == model["details"]["version"] > first

    photo, url = make_photo(1024, 128), f"{hooked.gateway}/predictions/sd"
    response = call(f"{url}/1.0", files={"data": file_of(photo)}, data={"frame": "black", "seed": 7})
    assert (response.headers["content-type"], response.headers["x-pipeline-version"]) == (
        "image/jpeg",
        str(model["version"]),
    )
    settings = {"negative_prompt": "blurry, text", "strength": 0.6, "steps": 20, "guidance_scale": 7, "seed": 7}
    settings["init_image"] = ImageOps.autocontrast(photo).resize((512, 64))
    expected = ImageOps.expand(oracle.draw("a watercolour painting, soft light", **settings), 16, "black")
    assert psnr(picture_of(response), Image.open(io.BytesIO(file_of(expected, "JPEG", quality=95, subsampling=0)))) > 50
    assert message_of(call(url, files={"data": PNG}, data={"frame": "gold"})) == "frame must be white or black"
