"""A fused LoRA must give the weights that its trainer's own merge gives."""

import json
import shutil

import diffusers
import peft
import pytest
import safetensors.torch
import torch

from sdtriton.export.errors import ExportError
from sdtriton.export.models.describe import describe_pipeline
from sdtriton.export.output.fingerprints import Fingerprints
from sdtriton.export.settings import ExportSettings
from sdtriton.export.sources import SourceOptions, open_source
from sdtriton.export.targets import cpu
from sdtriton.export.tracing.graphs import load_component
from sdtriton.ops.options.model import parse_lora
from support.families import build_family

TARGETS = {"unet": ["to_q", "to_v", "to_out.0", "conv1"], "text_encoder": ["q_proj", "fc1"]}
TARGETS["text_encoder_2"] = [*TARGETS["text_encoder"], "text_projection"]
PATTERNS = {"rank_pattern": {"to_v": 2, "fc1": 2}, "alpha_pattern": {r"attn2\.to_.": 6, "^conv1": 1, "fc1": 6}}
pytestmark = pytest.mark.filterwarnings("ignore:The following .*_pattern keys did not match")
VARIANTS = [{}, {"use_rslora": True}, PATTERNS, {"use_dora": True}]


@pytest.fixture
def model(made_once):
    return made_once("sdxl", lambda folder: build_family("sdxl", folder))


def fused(model, component, *loras):
    return load_component(
        component, open_source(str(model), SourceOptions(loras=tuple(map(parse_lora, map(str, loras)))))
    )


def config_for(component, **settings):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 32, "target_modules": TARGETS[component], **settings})


def train(adapted):
    torch.manual_seed(0)
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    return adapted


def save_peft_adapter(model, component, folder, **settings):
    """Returns PEFT's merge."""
    adapted = train(peft.get_peft_model(fused(model, component), config_for(component, **settings)))
    adapted.save_pretrained(folder)
    return adapted.merge_and_unload()


def merge_in_place(adapted):
    for layer in adapted.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.merge()
    weights = adapted.state_dict().items()
    return {key.replace(".base_layer", ""): weight for key, weight in weights if "lora_" not in key}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs if isinstance(theirs, dict) else theirs.state_dict())


@pytest.mark.parametrize(
    ("component", "settings"),
    [
        *(("unet", settings) for settings in VARIANTS),
        ("unet", {"lora_bias": True, "target_modules": ["to_out.0"]}),
        ("text_encoder", PATTERNS),
        ("text_encoder_2", {"target_modules": ["q_proj"]}),
    ],
)
def test_a_peft_adapter(model, tmp_path, component, settings):
    merged = save_peft_adapter(model, component, tmp_path, **settings)
    assert_same(fused(model, component, tmp_path), merged)
    assert_same(fused(model, component, tmp_path / "adapter_model.safetensors"), merged)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoHaConfig(r=2, alpha=3),
        peft.LoHaConfig(r=2, alpha=3, use_effective_conv2d=True),
        peft.LoKrConfig(r=1, alpha=3, decompose_both=True),
        peft.LoKrConfig(r=1, alpha=3, use_effective_conv2d=True),
        peft.LoKrConfig(r=64, alpha=32),
    ],
)
def test_a_loha_or_a_lokr(model, tmp_path, config):
    config.target_modules, config.init_weights = [*TARGETS["unet"], "conv_shortcut"], False
    adapted = peft.get_peft_model(fused(model, "unet"), config)
    adapted.save_pretrained(tmp_path)
    assert_same(fused(model, "unet", tmp_path), adapted.merge_and_unload())


def test_lycoris_scales_a_lokr_by_its_alpha_only_if_it_has_a_rank(model, tmp_path):
    own, tensors = fused(model, "unet"), {}
    first, left, right = torch.randn(4, 4), torch.randn(8, 2), torch.randn(2, 8)
    for name, scale, second in (
        ("to_q", 1, {"lokr_w2": left @ right}),
        ("to_k", 6 / 2, {"lokr_w2_a": left, "lokr_w2_b": right}),
    ):
        layer = f"mid_block.attentions.0.transformer_blocks.0.attn1.{name}"
        for role, tensor in {"lokr_w1": first.clone(), "alpha": torch.tensor(6.0), **second}.items():
            tensors[f"lycoris_{layer.replace('.', '_')}.{role}"] = tensor
        own.get_submodule(layer).weight += scale * torch.kron(first, left @ right)
    safetensors.torch.save_file(tensors, tmp_path / "a.safetensors")
    assert_same(fused(model, "unet", tmp_path), own)


def test_a_folder_with_a_peft_adapter_for_each_model(model, tmp_path):
    merged = {component: save_peft_adapter(model, component, tmp_path / component) for component in TARGETS}
    for component in TARGETS:
        assert_same(fused(model, component, tmp_path), merged[component])


@pytest.mark.parametrize("settings", VARIANTS)
def test_diffusers_save_lora_adapter(model, tmp_path, settings):
    unet = fused(model, "unet")
    unet.add_adapter(config_for("unet", **settings))
    train(unet).save_lora_adapter(tmp_path)
    assert_same(fused(model, "unet", tmp_path), merge_in_place(unet))


def test_diffusers_save_lora_weights(model, tmp_path):
    saved, merged = {}, {}
    for alpha, component in enumerate(TARGETS, 9):
        adapted, config = fused(model, component), config_for(component, lora_alpha=alpha, **PATTERNS)
        train(peft.inject_adapter_in_model(config, adapted))
        saved[f"{component}_lora_layers"] = peft.get_peft_model_state_dict(adapted)
        saved[f"{component}_lora_adapter_metadata"] = config.to_dict()
        merged[component] = merge_in_place(adapted)
    diffusers.StableDiffusionXLPipeline.save_lora_weights(tmp_path, **saved)
    for component in TARGETS:
        assert_same(fused(model, component, tmp_path), merged[component])


def test_a_doras_strength_scales_all_that_it_changes(model, tmp_path):
    merged, own = save_peft_adapter(model, "unet", tmp_path, use_dora=True).state_dict(), fused(model, "unet")
    halfway = {key: (weight + merged[key]) / 2 for key, weight in own.state_dict().items()}
    assert_same(fused(model, "unet", f"{tmp_path}:0.5"), halfway)
    assert_same(fused(model, "unet", f"{tmp_path}:0.5", f"{tmp_path}:0.5"), merged)


def test_a_dora_with_a_magnitude_for_each_input(model, tmp_path):
    """LyCORIS and OneTrainer make these."""
    name, own = "lora_te1_text_model_encoder_layers_0_mlp_fc1", fused(model, "text_encoder")
    weight = own.encoder.layers[0].mlp.fc1.weight
    up, down, lengths = torch.randn(len(weight), 2), torch.randn(2, 32), 1 + torch.rand(1, 32)
    tensors = {"lora_up.weight": up, "lora_down.weight": down, "dora_scale": lengths, "alpha": torch.tensor(1.0)}
    safetensors.torch.save_file({f"{name}.{key}": each for key, each in tensors.items()}, tmp_path / "a.safetensors")
    weight[:] = lengths * torch.nn.functional.normalize(weight + up @ down / 2, dim=0)
    assert_same(fused(model, "text_encoder", tmp_path), own)


def test_comfyuis_names(model, tmp_path):
    layers = {
        "diffusion_model.input_blocks.3.1.proj_in": ("unet", "down_blocks.1.attentions.0.proj_in"),
        "text_encoders.clip_l.transformer.text_model.encoder.layers.0.mlp.fc1": (
            "text_encoder",
            "encoder.layers.0.mlp.fc1",
        ),
        "text_encoders.clip_g.transformer.text_projection": ("text_encoder_2", "text_projection"),
    }
    expected, tensors = {component: fused(model, component) for component in TARGETS}, {}
    for name, (component, own_name) in layers.items():
        weight = expected[component].get_submodule(own_name).weight
        up, down = torch.randn(len(weight), 2), torch.randn(2, weight.shape[1])
        tensors |= {f"{name}.lora_up.weight": up, f"{name}.lora_down.weight": down}
        weight += 0.5 * up @ down
    norm = expected["unet"].down_blocks[0].resnets[0].norm2
    for ending, weight in (("diff", norm.weight), ("diff_b", norm.bias)):
        tensors[f"diffusion_model.input_blocks.1.0.out_layers.0.{ending}"] = difference = torch.randn(len(weight))
        weight += 0.5 * difference
    safetensors.torch.save_file(tensors, tmp_path / "comfy.safetensors")
    for component in TARGETS:
        assert_same(fused(model, component, f"{tmp_path}/comfy.safetensors:0.5"), expected[component])


def change_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes), encoding="utf-8-sig")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda folder: (folder / "adapter_config.json").unlink(), "adapter_config.json; put that file beside it"),
        (lambda folder: (folder / "adapter_config.json").write_text("{"), "can't be read"),
        (lambda folder: change_config(folder, r=8), "is another LoRA's"),
        (lambda folder: change_config(folder, lora_alpha=None), "gives no lora_alpha"),
        (lambda folder: change_config(folder, init_lora_weights="pissa_niter_4"), "merge it with PEFT"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "give the file itself"),
    ],
)
def test_a_peft_adapter_whose_strength_is_not_known_is_refused(tmp_path, spoil, words):
    save_peft_adapter("demo", "text_encoder", tmp_path)
    spoil(tmp_path)
    with pytest.raises(ExportError, match=words):
        fused("demo", "text_encoder", tmp_path)


def test_a_neighbours_config_is_not_taken(tmp_path):
    save_peft_adapter("demo", "text_encoder", tmp_path / "both")
    tensors = safetensors.torch.load_file(tmp_path / "both/adapter_model.safetensors")
    renamed = {key.replace("base_model.model", "text_encoder"): tensor for key, tensor in tensors.items()}
    safetensors.torch.save_file(renamed, tmp_path / "other.safetensors")
    beside = shutil.copy(tmp_path / "other.safetensors", tmp_path / "both")
    assert_same(fused("demo", "text_encoder", beside), fused("demo", "text_encoder", tmp_path / "other.safetensors"))


def test_another_alpha_makes_export_build_again(tmp_path):
    def fingerprints():
        source, settings = (
            open_source("demo", SourceOptions(loras=((tmp_path, 1),))),
            ExportSettings(cpu.TARGET, "torch", "fp32"),
        )
        made = Fingerprints(source, describe_pipeline(source, "sd", settings).architecture, settings)
        return made.of_graph("unet", "torch"), made.of_weights("unet", "fp32"), made.of_graph("text_encoder", "torch")

    save_peft_adapter("demo", "unet", tmp_path)
    before = fingerprints()
    change_config(tmp_path, lora_alpha=16)
    assert [one == other for one, other in zip(before, fingerprints(), strict=True)] == [False, False, True]
