"""The defaults of `ops export --prompt`, `--negative-prompt` and `--strength`."""

from dataclasses import asdict, replace

import pytest
from click.testing import CliRunner

from sdtriton.client import InvalidRequestError
from sdtriton.export.errors import ExportError
from sdtriton.export.models.defaults import check_defaults
from sdtriton.export.settings import ModelOverrides
from sdtriton.model_repository.description import describe_for_clients
from sdtriton.model_repository.tuning_file import Tuning
from sdtriton.ops.export import export
from sdtriton.pipeline.models.architecture import INSTRUCT
from sdtriton.pipeline.spec.manifest import Defaults, GraphRecord
from sdtriton.tuning.search.samples import choose_samples
from sdtriton.tuning.workload import build_workload
from support.in_process import load_in_process
from support.pictures import TOLERANCE, difference, make_mask, make_photo

STORED = {"prompt": "a red circle on a blue background", "negative_prompt": "a green square", "strength": 0.5}
PHOTO = make_photo(64, 64)


@pytest.fixture(scope="module")
def styled():
    return load_in_process(overrides=ModelOverrides(**STORED))


def test_a_photo_alone_is_drawn_with_the_defaults(styled, oracle):
    request = {"init_image": PHOTO, "seed": 1, "steps": 6}
    assert difference(styled.draw(None, **request), oracle.draw(**STORED, **request)) <= TOLERANCE
    assert styled.job(None, init_image=PHOTO, mask_image=make_mask(64, 64)).params.strength == 0.5


def test_an_empty_prompt_is_the_default_and_a_blank_one_is_none(styled, demo):
    def prompts(pipeline, text):
        params = pipeline.job(text, negative_prompt=text).params
        return params.prompt, params.negative_prompt

    assert prompts(styled, "") == (STORED["prompt"], STORED["negative_prompt"])
    assert prompts(styled, " ") == prompts(demo, "") == ("", "")
    assert prompts(styled, "mine") == ("mine", "mine")
    assert prompts(demo, " ") == (" ", " ")


def test_only_a_pipeline_without_a_default_requires_a_prompt(styled, demo):
    with pytest.raises(InvalidRequestError, match="prompt is required"):
        demo.job(None, init_image=PHOTO)
    graphs = dict.fromkeys(styled.engines, GraphRecord("", 0, {}, "fp32", "torch"))
    description = describe_for_clients(replace(styled.manifest, graphs=graphs), "cpu")
    assert description["required_inputs"] == [] and STORED.items() <= description["defaults"].items()


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--strength", "1.5"), ("--strength", "nan"), ("--prompt", "a" * 10_001), ("--prompt", "\udce9")],
)
def test_a_default_out_of_range_is_a_usage_error(flag, value):
    result = CliRunner().invoke(export, ["--model", "demo", flag, value])
    assert result.exit_code == 2 and f"'{flag}': it must be" in result.output


@pytest.mark.parametrize(
    ("flags", "model", "message"),
    [
        ({"prompt": "a cat <lora:fur:1>"}, {}, "--prompt has a tag"),
        ({"strength": 0.5}, {"denoiser_type": INSTRUCT}, "--strength has no effect"),
        ({"negative_prompt": "fur"}, {"guidance_width": 8}, "--negative-prompt has no effect"),
    ],
)
def test_a_default_that_the_model_cannot_use_is_refused(demo, flags, model, message):
    manifest = replace(demo.manifest, defaults=Defaults(**flags))
    with pytest.raises(ExportError, match=message):
        check_defaults(replace(manifest, architecture=replace(manifest.architecture, **model)), ModelOverrides(**flags))


def test_a_tuning_outlasts_a_change_of_these_defaults():
    as_released = {name: value for name, value in asdict(Defaults()).items() if "prompt" not in name}
    tuning = Tuning("demo", {"steps": 6}, {}, as_released)
    assert tuning.applies_to("demo", Defaults(**STORED))
    assert not tuning.applies_to("demo", Defaults(steps=4))


def test_tuning_measures_the_default_prompt(styled, demo):
    workload = build_workload(None, None, None, None, {}, print)
    manifest = replace(styled.manifest, defaults=Defaults(prompt="mine"))
    assert choose_samples(workload, manifest, 1, print)[0].params.prompt == "mine"
    assert choose_samples(workload, demo.manifest, 1, print)[0].params.prompt
