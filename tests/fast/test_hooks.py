"""What hooks are given and what they may leave, and the examples, with no server."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from sdtriton.client import InvalidRequestError
from sdtriton.client.files.prompts import read_prompts
from sdtriton.export.errors import ExportError
from sdtriton.export.models.hooks import read_hooks_file
from sdtriton.pipeline.hooks.child import call_after, call_before
from sdtriton.pipeline.hooks.errors import MisuseError
from sdtriton.pipeline.hooks.hook_file import import_hooks
from sdtriton.pipeline.request.resized_inputs import resize_inputs
from support.pictures import difference, file_of, make_mask, make_photo

EXAMPLES = Path(__file__).parents[2] / "examples/hooks"
PHOTO, MASK = make_photo(72, 56), make_mask(72, 56)
HOLED = Image.merge("RGBA", [*PHOTO.split(), ImageOps.invert(MASK)])
PROMPTS = {"prompt": "a cat", "negative_prompt": ""}
INFO = {"seed": 1, "output_format": "png", "warnings": []}


def as_hook(code):
    return lambda request, result=None: exec(code, {**globals(), "request": request, "result": result})


def after_before(hook, values, prompts=PROMPTS):
    return {name: value for name, value in (values | call_before(hook, values, prompts)).items() if value is not None}


def example(name):
    return import_hooks((EXAMPLES / name).read_bytes(), name)


def from_a_phone(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return file_of(image.rotate(90, expand=True), exif=exif, icc_profile=profile)


def test_a_hook_sees_upright_rgb_photos_and_none_for_what_was_not_given(demo):
    seen = []
    values = demo.values(init_image=from_a_phone(PHOTO), mask_image=HOLED, strength=0.7, extra={"a": [1]})
    assert call_before(seen.append, values, PROMPTS) == {}
    (request,) = seen
    assert difference(request.init_image, PHOTO) == difference(request.mask_image, MASK.convert("RGB")) == 0
    assert (request.prompt, request.strength, request.extra) == ("a cat", 0.7, {"a": [1]})
    assert request.steps is request.control_image is None and not hasattr(request, "style")


def test_a_photo_that_is_only_looked_at_keeps_its_file(demo):
    hook = as_hook("request.init_image = request.init_image.convert('RGB'); request.mask_image.getbbox()")
    assert call_before(hook, demo.values(init_image=HOLED, mask_format="openai"), PROMPTS) == {}


@pytest.mark.parametrize(
    "inputs", [{"init_image": HOLED, "mask_format": "alpha"}, {"mask_image": HOLED, "mask_format": "alpha"}]
)
@pytest.mark.parametrize("name", ["init_image", "mask_image"])
def test_a_photo_or_mask_changed_in_place_keeps_its_meaning(demo, inputs, name):
    values = demo.values(**{"init_image": from_a_phone(PHOTO), **inputs})
    expected = {key: array.copy() for key, array in resize_inputs(values, demo.manifest).arrays.items()}
    expected[name][-1, -1] = 255
    changed = after_before(as_hook(f"request.{name}.putpixel((71, 55), (255, 255, 255))"), values)
    arrays = resize_inputs(changed, demo.manifest).arrays
    assert all((arrays[key] == expected[key]).all() for key in ("init_image", "mask_image"))


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "I;16", "F", "HSV"])
def test_a_hook_may_leave_a_photo_of_any_mode(demo, mode):
    image = Image.new("L", (8, 8), 0).convert("RGB" if mode == "HSV" else "L").convert(mode)
    changed = after_before(lambda request: setattr(request, "init_image", image), demo.values())
    assert difference(changed["init_image"].decode("white"), Image.new("RGB", (8, 8))) == 0


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("request.steps = 0", InvalidRequestError, "steps must be from 1 to 500, not 0 .*before hook"),
        ("request.width = 64.0", InvalidRequestError, "width must be of type int, not float"),
        ("request.extra['a'] = {1}", InvalidRequestError, "extra must hold only what JSON can"),
        ("request.init_image = np.zeros((8, 8))", InvalidRequestError, "must be a PIL image .*not ndarray"),
        ("request.init_image = __file__", InvalidRequestError, "paths and links are not fetched"),
        ("request.init_image = Image.new('L', (0, 0))", InvalidRequestError, "this one is 0x0"),
        ("request.num_inference_steps = 4", MisuseError, "did you mean steps?"),
        ("request.promt", MisuseError, "did you mean prompt?"),
        ("request.output_encoding = 'base64'", MisuseError, "can't be changed"),
    ],
)
def test_what_before_leaves_is_checked(demo, code, error, message):
    with pytest.raises(error, match=message):
        call_before(as_hook(code), demo.values(), PROMPTS)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("result.image = None", "must be a PIL image, not NoneType"),
        ("result.image = result.image.crop((0, 0, 0, 0))", "it is 0x0"),
        ("result.img = result.image", "did you mean image?"),
        ("result.info['a'] = np.int64(1)", "only what JSON can: Object of type int64"),
        ("result.info['a'] = float('nan')", "only what JSON can"),
        ("result.info['a'] = 'a' * 10**6", "at most 1,000,000 characters"),
        ("result.info['warnings'] = 'careful'", "list of strings"),
    ],
)
def test_what_after_leaves_is_checked(code, message):
    with pytest.raises(MisuseError, match=message):
        call_after(as_hook(code), {}, PROMPTS, PHOTO, INFO)


def test_a_returned_value_is_not_silently_dropped():
    with pytest.raises(MisuseError, match=r"set result\.image instead"):
        call_after(lambda request, result: ImageOps.flip(result.image), {}, PROMPTS, PHOTO, INFO)


def test_after_adds_to_info_and_cannot_change_the_settings():
    _, added = call_after(as_hook("result.info.update(seed=2, box=(1, 2))"), {}, PROMPTS, PHOTO, INFO)
    assert added == {"box": [1, 2], "warnings": ["the after hook can't change seed in info; use a key of its own"]}


def test_transparency_is_kept_where_the_format_has_it_and_hides_nothing():
    on_white = Image.composite(Image.new("RGB", PHOTO.size, "white"), PHOTO, MASK)
    png, _ = call_after(as_hook("result.image = HOLED"), {}, PROMPTS, PHOTO, INFO)
    jpeg, _ = call_after(as_hook("result.image = HOLED"), {}, PROMPTS, PHOTO, {**INFO, "output_format": "jpeg"})
    assert difference(png.getchannel("A"), HOLED.getchannel("A")) == 0
    assert difference(png.convert("RGB"), on_white) == difference(jpeg, on_white) == 0


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("{'style': 'ink'}", "JSON object.*double quotes"),
        ("[1]", "JSON object"),
        ('{"a": NaN}', "NaN is not JSON"),
        ('{"a":' * 33 + "1" + "}" * 33, "32 levels"),
        ('{"a":' + "[" * 50_000, "32 levels"),
        ({"a": "a" * 100_000}, "100,000 characters"),
        ([1], "must be a dict"),
    ],
    ids=range(7),
)
def test_extra_is_a_json_object_within_limits(demo, extra, message):
    with pytest.raises(InvalidRequestError, match=f"^extra .*{message}"):
        demo.values(extra=extra)


def test_extra_is_read_from_prompt_files_and_needs_hooks(demo, tmp_path):
    extra = {"style": "é", "size": [1, 2.5, True, None], "deep": json.loads('{"a":' * 31 + "1" + "}" * 31)}
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "a", "extra": extra}))
    (tmp_path / "a.csv").write_text('prompt,extra\na,"{}"'.format(json.dumps(extra).replace('"', '""')))
    for path in tmp_path.iterdir():
        assert demo.values(**read_prompts(path, print)[0].values)["extra"] == extra
    assert demo.job(extra=extra).warnings == ["extra has no effect unless the pipeline was exported with --hooks"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"def before(request)\n", "line 1: expected ':'"),
        (b"\nimport no_such_module", "line 2: ModuleNotFoundError.*only this one file is copied"),
        (b"import sys; sys.exit()", "SystemExit"),
        (b"def preprocess(request): pass", "defines no hook"),
        (b"def after(result): pass", r"def after\(request, result\)"),
        (b"async def before(request): pass", "plain function"),
        ("def before(request): pass".encode("utf-16"), "save it as UTF-8"),
        ("def before(request): 'café'".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_file_that_cannot_be_hooks_says_why(source, message):
    with pytest.raises(MisuseError, match=message):
        import_hooks(source, "hooks.py")


def test_export_imports_the_file_alone_as_notepad_saves_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "mine.py"
    path.write_text("def after(request, result):\n    'café'\n", "utf-8-sig", newline="\r\n")
    assert read_hooks_file(path, 1, 1).functions == ["after"]
    (tmp_path / "helper.py").touch()
    path.write_text("import helper")
    with pytest.raises(ExportError, match=r"mine\.py can't be used as hooks: line 1: .*'helper'"):
        read_hooks_file(path, 1, 1)


def test_the_styles_example(demo):
    hooks = example("styles.py")
    values = after_before(hooks["before"], demo.values(extra={"style": "ink"}))
    assert values["prompt"].startswith("a cat, ink drawing") and values["negative_prompt"] == "colour, photo"
    assert call_after(hooks["after"], values, PROMPTS, PHOTO, INFO)[1]["style"] == "ink"
    assert call_before(hooks["before"], demo.values(), PROMPTS) == {}
    for wrong in ("chalk", ["ink"]):
        with pytest.raises(InvalidRequestError, match="one of ink, oil, photo"):
            call_before(hooks["before"], demo.values(extra={"style": wrong}), PROMPTS)


def test_the_watermark_example():
    photo = make_photo(512, 384)
    image, added = call_after(example("watermark.py")["after"], {}, PROMPTS, photo.copy(), INFO)
    rows, columns = np.nonzero((np.asarray(image) != np.asarray(photo)).any(axis=2))
    assert len(rows) > 300 and rows.min() > 340 and columns.min() > 380 and added["watermark"]


def test_the_edges_example(demo):
    photo = Image.new("RGB", (1536, 1024), "navy")
    photo.paste("yellow", (400, 200, 1200, 800))
    changes = call_before(example("edges.py")["before"], demo.values(init_image=photo), PROMPTS)
    edges = changes.pop("control_image").decode("black")
    assert not changes and edges.size == (768, 512) and not edges.crop((205, 105, 595, 395)).getbbox()
    assert np.allclose(edges.getbbox(), (200, 100, 600, 400), atol=2)
