"""The memory plan for the true architectures, and how PyTorch holds the weights that the plan calls for."""

import json
from unittest.mock import patch

import pytest
import torch
from click.testing import CliRunner
from torch import nn

from sdtriton.export.memory.profiles import plan_profiles
from sdtriton.export.sources import open_source
from sdtriton.export.tracing.graphs import load_component
from sdtriton.ops.cli import ops
from sdtriton.pipeline.engines.torch_weights import place_weights
from sdtriton.pipeline.spec.graph_inputs import sample_inputs
from sdtriton.pipeline.spec.manifest import Limits
from sdtriton.pipeline.spec.profiles import Shape
from support.in_process import load_in_process
from support.tiny_transformers import ARCHITECTURES, tiny_transformer
from support.true_models import copy_transformer_configs

CPU = torch.device("cpu")


def plan_for(test_data, tmp_path, model, gigabytes, *flags):
    if not (tmp_path / model).exists():
        copy_transformer_configs(test_data, model, tmp_path / model)
    arguments = ["export", "--dry-run", "--json", "--model", tmp_path / model, "--repository", tmp_path / "models"]
    arguments += ["--target", "cuda", "--gpu-memory", gigabytes, "--max-size", "1024x1024", *flags]
    return json.loads(CliRunner().invoke(ops, list(map(str, arguments))).stdout)


@pytest.mark.parametrize(
    ("model", "gigabytes"), [("sd35-medium", 12), ("flux2-klein-4b", 12), ("z-image-turbo", 16), ("flux1-dev", 24)]
)
def test_it_fits_a_rented_card_and_gives_nothing_up_on_a_large_one(model, gigabytes, test_data, tmp_path):
    plan = plan_for(test_data, tmp_path, model, gigabytes)
    assert plan["fits"] and plan["gpu_memory_bytes"] <= 0.95 * gigabytes * 1e9 and plan["max_size"] == "1024x1024"
    assert plan["offloaded"] == ["text_encoder"]
    assert "fp32" not in {graph["precision"] for graph in plan["graphs"].values()}
    roomy = plan_for(test_data, tmp_path, model, 80)
    assert roomy["graphs"]["transformer"]["engine"] == "tensorrt"
    assert (roomy["offloaded"], roomy["max_batch"]) == ([], 4)


def test_a_model_that_cannot_fit_says_what_would(test_data, tmp_path):
    plan = plan_for(test_data, tmp_path, "flux1-dev", 12)
    needed = float(plan["notes"][0].partition("it takes ")[2].partition(" GB")[0])
    assert not plan["fits"] and plan_for(test_data, tmp_path, "flux1-dev", needed)["fits"]


def outputs_of(name, graph, made_once, change):
    """The graph's output with all its weights in fp32, and after `change` to its models in bf16."""
    folder = tiny_transformer(name, made_once)
    architecture, source = load_in_process(folder).manifest.architecture, open_source(str(folder))
    arrays = sample_inputs(graph, Shape(2, 8, 8, 1), architecture)
    inputs, outputs = {key: torch.from_numpy(array) for key, array in arrays.items()}, []
    for prepare in (nn.Module.float, change):
        models = {each: load_component(each, source, "bf16") for each in architecture.components_of(graph)}
        for model in models.values():
            prepare(model)
        with torch.inference_mode():
            outputs.append(architecture.make_module(graph, models).compute(inputs, ["output"])["output"])
    return *outputs, models


def matrices_of(models):
    return [weight for model in models.values() for weight in model.parameters() if weight.ndim == 2]


@pytest.mark.parametrize("is_offloaded", [False, True])
@pytest.mark.parametrize("graph", ["text_encoder", "transformer"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_weights_in_16_bits_compute_in_fp32(name, graph, is_offloaded, made_once):
    expected, output, models = outputs_of(
        name, graph, made_once, lambda model: place_weights(model, CPU, torch.float32, False, is_offloaded)
    )
    torch.testing.assert_close(output, expected)
    assert all(weight.dtype == torch.bfloat16 for weight in matrices_of(models) if len(weight) > 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_8_bit_weights_change_the_output_a_little(name, dtype, made_once):
    expected, output, models = outputs_of(
        name, "transformer", made_once, lambda model: place_weights(model, CPU, dtype, True, False)
    )
    assert 0 < (output - expected).norm() / expected.norm() < 0.03
    assert any(getattr(weight, "qdata", weight).dtype == torch.int8 for weight in matrices_of(models))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_offloaded_text_encoder_keeps_its_matrices_on_the_host(name, made_once):
    """`meta` stands for the GPU. An operation fails if some of its tensors are there and others on the host."""
    folder, device = tiny_transformer(name, made_once), torch.device("meta")
    architecture, source = load_in_process(folder).manifest.architecture, open_source(str(folder))
    models = {component: load_component(component, source, "bf16") for component in source.text_encoders}
    for model in models.values():
        place_weights(model, device, torch.bfloat16, False, True)
        assert all(weight.is_cpu == (weight.ndim == 2) for weight in model.parameters())
    token_ids = torch.from_numpy(sample_inputs("text_encoder", Shape(2, 1, 1, 1), architecture)["token_ids"])
    # Or transformers would look at the tokens' values, to see if it can do without a mask.
    with patch("transformers.masking_utils.is_tracing", return_value=True):
        output = architecture.make_module("text_encoder", models)(token_ids.to(device))
    assert output.is_meta and output.shape == (2, *architecture.text_shape())


def test_tensorrt_gets_no_profile_with_a_fixed_batch_beside_one_without(made_once):
    architecture = load_in_process(tiny_transformer("klein", made_once)).manifest.architecture
    for max_batch, engine, expected in ((4, "tensorrt", [2, 2, 4]), (1, "tensorrt", [1, 1]), (4, "torch", [1, 1, 4])):
        profiles = plan_profiles(architecture, Limits(128, 128, max_batch), denoiser_engine=engine)["transformer"]
        assert [profile.max_shape.batch_size for profile in profiles] == expected
