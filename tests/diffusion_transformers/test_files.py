"""Single files and LoRAs, as people download them."""

import gzip
import json

import diffusers
import pytest
import safetensors.torch
import torch
from diffusers.loaders import single_file_utils

from sdtriton.export.errors import ExportError
from sdtriton.export.settings import SourceOptions
from sdtriton.export.sources import open_source, open_without_weights
from sdtriton.export.sources.adapters.lora import LoraFile
from sdtriton.export.sources.adapters.lora_layers import layers_of
from sdtriton.export.sources.transformer_loading import load_huge_component
from support.in_process import load_in_process
from support.loras import draw_in_one_batch, store
from support.pictures import TOLERANCE, difference
from support.tiny_transformers import (
    ARCHITECTURES,
    TransformerOracle,
    requests_for,
    tiny_transformer,
    with_original_names,
)
from support.true_models import copy_transformer_configs, write_checkpoint

CONVERTERS = {
    "sd3": single_file_utils.convert_sd3_transformer_checkpoint_to_diffusers,
    "klein": single_file_utils.convert_flux2_transformer_checkpoint_to_diffusers,
    "z-image": single_file_utils.convert_z_image_transformer_checkpoint_to_diffusers,
    "flux-dev": single_file_utils.convert_flux_transformer_checkpoint_to_diffusers,
}


def transformer_of(folder):
    source = open_source(str(folder))
    return load_huge_component(source, "transformer", torch.float32).state_dict(), source.recipe


def save(tensors, path, prefix=""):
    safetensors.torch.save_file({prefix + key: tensor.clone() for key, tensor in tensors.items()}, path)
    return path


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_original_names_are_those_that_diffusers_converts(name, made_once):
    tensors, recipe = transformer_of(tiny_transformer(name, made_once))
    if name == "flux-dev":
        # Its converter takes only the true width. One value stands for each row.
        with torch.device("meta"):
            model = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=2, guidance_embeds=True)
        tensors = {
            key: torch.rand(len(each), *[1] * (each.ndim - 1)).expand(
                each.shape if "norm_out" in key else [-1] * each.ndim
            )
            for key, each in model.state_dict().items()
        }
    original = with_original_names(tensors, recipe)
    converted = CONVERTERS[name](dict(original))
    assert original.keys() != tensors.keys() == converted.keys()
    assert [key for key in tensors if not torch.equal(converted[key], tensors[key])] == []


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_single_file_draws_what_its_folder_draws(name, prefix, made_once, tmp_path):
    folder, request = tiny_transformer(name, made_once), requests_for(name)[0]
    oracle = TransformerOracle(name, folder)
    # Another model than the folder's, from which only the other components may come.
    for weight in oracle.pipeline.transformer.parameters():
        weight.data *= 1.2
    original = with_original_names(oracle.pipeline.transformer.state_dict(), transformer_of(folder)[1])
    file = save(original, tmp_path / "mine.safetensors", prefix)
    pipeline = load_in_process(file, SourceOptions(config=str(folder)))
    assert difference(pipeline.draw(**request), oracle.draw(**request)) <= TOLERANCE


def test_a_single_file_with_its_text_encoders_uses_its_own(made_once, tmp_path):
    folder, request = tiny_transformer("sd3", made_once), requests_for("sd3")[0]
    oracle, (tensors, recipe) = TransformerOracle("sd3", folder), transformer_of(folder)
    whole = {f"model.diffusion_model.{key}": each for key, each in with_original_names(tensors, recipe).items()}
    for component, prefix in (("text_encoder", "clip_l"), ("text_encoder_2", "clip_g"), ("text_encoder_3", "t5xxl")):
        encoder = getattr(oracle.pipeline, component)
        for weight in encoder.parameters():
            weight.data *= -1.5
        whole |= encoder.state_dict(prefix=f"text_encoders.{prefix}.transformer.")
    pipeline = load_in_process(save(whole, tmp_path / "whole.safetensors"), SourceOptions(config=str(folder)))
    assert difference(pipeline.draw(**request), oracle.draw(**request)) <= TOLERANCE
    assert difference(pipeline.draw(**request), load_in_process(folder).draw(**request)) > TOLERANCE


def test_a_single_file_that_cannot_be_used_says_why(made_once, tmp_path):
    folder, other = (str(tiny_transformer(name, made_once)) for name in ("flux-dev", "klein"))
    original = with_original_names(*transformer_of(folder))
    with pytest.raises(ExportError, match="another kind of model"):
        open_source(str(save(original, tmp_path / "a.safetensors")), SourceOptions(config=other))
    with pytest.raises(ExportError, match=r"already quantised.*download the bf16"):
        open_source(str(save(original | {"img_in.scale_weight": torch.ones(())}, tmp_path / "b.safetensors")))
    del original["single_blocks.0.linear1.weight"]
    with pytest.raises(ExportError, match=r"single_transformer_blocks\.0"):
        load_in_process(save(original, tmp_path / "c.safetensors"), SourceOptions(config=folder))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_lora_with_the_original_names_is_the_same_fused_or_per_request(name, made_once, tmp_path):
    folder, request = tiny_transformer(name, made_once), requests_for(name)[0]
    (tensors, recipe), generator = transformer_of(folder), torch.Generator().manual_seed(0)
    merged, lora = with_original_names(tensors, recipe), {}
    for key, weight in merged.items():
        if weight.ndim == 2 and key.endswith(".weight"):
            layer = "lora_unet_" + key.removesuffix(".weight").replace(".", "_")
            down = torch.randn(4, weight.shape[1], generator=generator) / weight.shape[1] ** 0.5
            up = 0.2 * torch.randn(len(weight), 4, generator=generator)
            lora |= {
                f"{layer}.lora_down.weight": down,
                f"{layer}.lora_up.weight": up,
                f"{layer}.alpha": torch.tensor(2),
            }
            merged[key] = weight + 0.5 * up @ down
    file = save(lora, tmp_path / "style.safetensors")
    expected = load_in_process(save(merged, tmp_path / "m.safetensors"), SourceOptions(config=str(folder))).draw(
        **request
    )

    assert difference(load_in_process(folder, SourceOptions(loras=((file, 1.0),))).draw(**request), expected) <= 1
    pipeline = load_in_process(folder, lora_rank=8)
    requests = [request | {"loras": "style"}, request]
    styled, plain = draw_in_one_batch(pipeline, store(pipeline.manifest, tmp_path, file), requests)
    assert difference(styled, expected) <= 1 and difference(plain, expected) > TOLERANCE


@pytest.mark.parametrize(
    ("model", "listings"),
    [
        ("sd35-medium", "sd3*"),
        ("flux2-klein-4b", "flux2-klein-4b-*"),
        ("z-image-turbo", "z-image-*"),
        ("flux1-dev", "flux1-ai-*"),
    ],
)
def test_every_layer_of_real_loras_has_its_place(model, listings, test_data, tmp_path):
    source = open_without_weights(str(copy_transformer_configs(test_data, model, tmp_path / model))).source
    layers, paths = layers_of(source), sorted((test_data / "lora-keys").glob(listings))
    assert paths
    for path in paths:
        (folder := tmp_path / path.name).mkdir()
        if "peft" in path.name:
            (folder / "adapter_config.json").write_text('{"r": 32, "lora_alpha": 32}')
        with (gzip.open if path.suffix == ".gz" else open)(path) as file:
            lora = LoraFile(write_checkpoint(folder / "a.safetensors", json.load(file)))
        placed = sum(map(len, lora.place_in(layers).values()))
        assert placed >= sum(map(len, lora.by_component.values())) > 0, path.name


def test_a_lora_for_the_larger_klein_is_refused(test_data, tmp_path):
    folder = copy_transformer_configs(test_data, "flux2-klein-4b", tmp_path / "klein")
    shapes = json.loads((test_data / "lora-keys/flux2-klein-9b-simpletuner-lokr.part.json").read_text())
    with pytest.raises(ExportError, match="is for another family"):
        lora = LoraFile(write_checkpoint(tmp_path / "a.safetensors", shapes))
        lora.place_in(layers_of(open_without_weights(str(folder)).source))
