"""The stored formats' keys are fixed, whatever the code calls them."""

import json
from dataclasses import replace

import pytest

from sdtriton.model_repository.description import describe_for_clients
from sdtriton.model_repository.errors import RepositoryError
from sdtriton.model_repository.manifest_file import read_manifest, write_manifest
from sdtriton.pipeline.models.architecture import INSTRUCT, SafetyCheckerConfig
from sdtriton.pipeline.spec.manifest import GraphRecord
from sdtriton.pipeline.spec.profiles import Profile, Shape


@pytest.fixture
def manifest(demo):
    architecture = replace(demo.manifest.architecture, safety_checker=SafetyCheckerConfig(224, 224, [0.5], [0.25]))
    graph = GraphRecord("", 0, {"model.onnx": {"size": 1, "sha256": ""}}, "fp32", "onnxruntime")
    return replace(
        demo.manifest,
        architecture=architecture,
        graphs=dict.fromkeys(architecture.graphs, graph),
        profiles={"unet": [Profile(Shape(1, 1, 1, 1), Shape(2, 8, 8, 1), Shape(8, 9, 16, 3))]},
    )


@pytest.fixture
def path(manifest, tmp_path):
    (tmp_path / "sd").mkdir()
    write_manifest(manifest, tmp_path)
    return tmp_path / "sd/manifest.json"


def test_a_manifest_is_written_with_the_released_names_and_read_back(manifest, path):
    stored = json.loads(path.read_text())
    assert stored["profiles"]["unet"] == [{"smallest": [1, 1, 1, 1], "usual": [2, 8, 8, 1], "largest": [8, 9, 16, 3]}]
    assert stored["architecture"]["task"] == "plain" and stored["architecture"]["screen"]["spread"] == [0.25]
    assert read_manifest(path.parents[1], "sd") == manifest


@pytest.mark.parametrize("keys", [["engine"], ["graphs", "unet", "precision"], ["architecture", "task"]])
def test_a_missing_key_is_named_and_not_guessed(path, keys):
    parent = stored = json.loads(path.read_text())
    for key in keys[:-1]:
        parent = parent[key]
    del parent[keys[-1]]
    path.write_text(json.dumps(stored))
    with pytest.raises(RepositoryError, match=rf"can't be read \([\w.]*{keys[-1]}: Field required\); run `ops export"):
        read_manifest(path.parents[1], "sd")


def test_a_pipeline_publishes_the_inputs_that_it_supports(manifest):
    def describe(**changes):
        return describe_for_clients(replace(manifest, architecture=replace(manifest.architecture, **changes)), "cpu")

    optional = {"strength", "image_guidance_scale", "control_image", "negative_prompt"}
    assert optional & set(describe()["inputs"]) == {"strength", "negative_prompt"}
    assert optional & set(describe(has_controlnet=True, guidance_width=8)["inputs"]) == {"strength", "control_image"}
    editing = describe(denoiser_type=INSTRUCT)
    assert optional & set(editing["inputs"]) == {"image_guidance_scale", "negative_prompt"}
    assert (describe()["required_inputs"], editing["required_inputs"]) == (["prompt"], ["prompt", "init_image"])
