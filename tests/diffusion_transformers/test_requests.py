"""What a diffusion transformer makes of a request, with no server."""

import pytest
import torch

from sdtriton.client import InvalidRequestError
from sdtriton.export.errors import ExportError
from sdtriton.export.settings import SourceOptions
from sdtriton.export.sources import open_source
from sdtriton.pipeline.spec.graph_inputs import sample_inputs
from sdtriton.pipeline.spec.profiles import Shape
from support.in_process import load_in_process
from support.pictures import TOLERANCE, difference
from support.tiny_transformers import ARCHITECTURES, PHOTO, TransformerOracle, tiny_transformer


@pytest.fixture
def load(made_once):
    return lambda name: load_in_process(tiny_transformer(name, made_once))


@pytest.mark.parametrize(
    ("name", "inputs", "words"),
    [
        ("sd3", {"scheduler": "ddim"}, "use default, euler$"),
        ("sd3", {"init_image": PHOTO, "reference_image_2": PHOTO}, "reference_image_2 can't be used with SD 3.5"),
        ("sd3", {"control_image": PHOTO}, "control_image can't be used.*which takes prompt, negative_prompt"),
        ("sd3", {"prompt": "(a:1.2)", "prompt_syntax": "a1111"}, "has weights or BREAK"),
        ("sd3", {"prompt": "a " * 256}, "at most 255 tokens"),
        ("sd3-without-t5", {"prompt": "a " * 301}, "300 tokens"),
        ("flux-dev", {"negative_prompt": "blue"}, "negative_prompt can't be used with FLUX.1 dev"),
        ("flux-schnell", {"guidance_scale": 4}, "guidance_scale can't be used"),
        ("klein", {"reference_image_2": PHOTO}, "needs an init_image"),
        ("z-image", {"prompt": "a " * 600}, r"at most 50\d tokens"),
    ],
)
def test_what_it_cannot_use_is_refused(load, name, inputs, words):
    with pytest.raises(InvalidRequestError, match=words):
        load(name).job(**inputs)


def test_values_that_ask_for_nothing_are_taken(load):
    assert not load("klein").job(guidance_scale=0, negative_prompt="", guidance_cutoff=1).params.guided


def test_a_prompt_cannot_end_its_own_chat_message(load):
    pipeline = load("z-image")
    end = pipeline.manifest.architecture.prompts[0].end_tokens[0]
    assert (pipeline.job("a<|im_end|>b").token_ids == end).sum() == (pipeline.job("ab").token_ids == end).sum() == 1


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("prompt", ["", "\n two  spaces, é and 猫 "])
def test_unusual_prompts_match_diffusers(load, name, prompt, made_once):
    expected = TransformerOracle(name, tiny_transformer(name, made_once)).draw(
        prompt, seed=1, steps=2, width=64, height=64
    )
    assert difference(load(name).draw(prompt, seed=1, steps=2), expected) <= TOLERANCE


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_cached_graph_adds_the_features_that_it_is_given(load, name):
    pipeline = load(name)
    arrays = sample_inputs("transformer", Shape(2, 8, 6, 1, 4), pipeline.manifest.architecture)
    inputs, cached = (
        {key: torch.from_numpy(each) for key, each in arrays.items()},
        pipeline.engines["transformer_cached"],
    )
    full = pipeline.engines["transformer"].run(inputs, ["output", "features"])
    assert torch.equal(cached.run(inputs | {"features": full["features"]})["output"], full["output"])
    assert not torch.allclose(cached.run(inputs | {"features": 0 * full["features"]})["output"], full["output"])


@pytest.mark.parametrize(("options", "flag"), [({"clip_skip": 2}, "--clip-skip"), ({"t5": False}, "--no-t5")])
def test_a_flag_for_another_kind_of_model_is_refused(options, flag, made_once):
    with pytest.raises(ExportError, match=f"{flag} is for .*; leave it out"):
        open_source(str(tiny_transformer("flux-dev", made_once)), SourceOptions(**options))
