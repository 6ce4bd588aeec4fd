"""Reading models from folders, single files and pickles."""

import argparse
import collections
import json
import math
import os
import re
import shutil
import sys
import types

import numpy as np
import pytest
import safetensors.torch
import torch
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from transformers import CLIPConfig

from sdtriton.export.demo import MODEL_FOLDER
from sdtriton.export.errors import ExportError
from sdtriton.export.models.family import detect_family
from sdtriton.export.sources import SourceOptions, loading, open_source
from sdtriton.export.sources.adapters.lora import read_lora
from sdtriton.export.sources.adapters.vocabulary import load_vocabulary
from sdtriton.export.sources.checkpoints import config_id
from sdtriton.export.sources.folders import Folder, read_pipeline
from sdtriton.export.sources.source import Component
from support.commands import error_of
from support.true_models import copy_configs, true_shapes, write_checkpoint

FIRST_LAYER = "model.diffusion_model.input_blocks.0.0.weight"
APPLE_DOUBLE = b"\0\x05\x16\x07\0\x02\0\0Mac OS X        " + bytes(4072)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(MODEL_FOLDER, tmp_path / "model")


@pytest.mark.parametrize(
    ("keys", "configs", "old_names"),
    [("sd1-ldm", "sd15", False), ("sd1-ldm", "sd15", True), ("sdxl-sgm", "sdxl-base", 0)],
)
def test_every_weight_is_found_under_the_true_names(test_data, tmp_path, monkeypatch, keys, configs, old_names):
    """`make test-models` exports such files in full."""
    shapes = true_shapes(test_data, keys)
    if old_names:
        shapes = {key.replace("transformer.text_model.", "transformer."): shape for key, shape in shapes.items()}
    path = write_checkpoint(tmp_path / "mine.safetensors", shapes)
    source = open_source(str(path), SourceOptions(config=str(copy_configs(test_data, configs, tmp_path / "configs"))))

    def weightless(path, prefixes):
        return {key: torch.empty(shape, device="meta") for key, shape in shapes.items() if key.startswith(prefixes)}

    monkeypatch.setattr(loading, "read_tensors", weightless)
    counts = {
        name: loading.load_base_component(name, component).num_parameters()
        for name, component in source.components.items()
    }
    assert (counts["unet"], counts["vae"]) == ({"sd15": 859_520_964, "sdxl-base": 2_567_463_684}[configs], 83_653_863)
    # As in a file whose weights were scaled to fit fp8.
    scale = "model.diffusion_model.middle_block.1.proj_in.scale_weight"
    shapes[scale] = []
    with pytest.raises(ExportError, match=r"no place for, such as .*scale_weight"):
        loading.load_base_component("unet", source.components["unet"])
    del shapes[scale]
    shapes.pop(next(key for key in shapes if "middle_block.1.proj_in.weight" in key))
    with pytest.raises(ExportError, match=r"lacks weights .* mid_block\.attentions\.0\.proj_in"):
        loading.load_base_component("unet", source.components["unet"])


def test_a_checkpoints_family_is_told_from_its_header(test_data, tmp_path):
    sd1, sdxl = true_shapes(test_data, "sd1-ldm"), true_shapes(test_data, "sdxl-sgm")
    sd2 = {key: [320, 1024] if key.endswith("attn2.to_k.weight") else shape for key, shape in sd1.items()}
    for label, shapes, ending in (
        ("a", sd1, "v1-5"),
        ("a", {**sd1, FIRST_LAYER: [320, 9, 3, 3]}, "stable-diffusion-inpainting"),
        ("a", {**sd1, FIRST_LAYER: [320, 8, 3, 3]}, "instruct-pix2pix"),
        ("a", sdxl, "xl-base-1.0"),
    ):
        assert config_id(label, shapes).endswith(ending)
    assert config_id("a", sd2, "epsilon").endswith("2-1-base") and config_id("a", sd2, "v_prediction").endswith("2-1")
    with pytest.raises(ExportError, match=r"is SD 2, and doesn't say .* --prediction-type"):
        config_id("database_512", sd2)

    source_options = SourceOptions(config=str(copy_configs(test_data, "sdxl-base", tmp_path / "configs")))
    marked = write_checkpoint(tmp_path / "a.safetensors", {**sdxl, "v_pred": [0], "ztsnr": [0]})
    family = detect_family(open_source(str(marked), source_options))
    assert family.title == "SDXL (v-prediction)" and family.scheduler_config["rescale_betas_zero_snr"]
    with pytest.raises(ExportError, match="pass another --config"):
        open_source(str(write_checkpoint(tmp_path / "b.safetensors", sd1)), source_options)
    without_vae = {key: shape for key, shape in sdxl.items() if not key.startswith("first_stage")}
    with pytest.raises(ExportError, match="has no vae; pass one with --vae"):
        open_source(str(write_checkpoint(tmp_path / "c.safetensors", without_vae)), source_options)
    offline = {**os.environ, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    assert "give --config a folder" in error_of("export", "--model", marked, cwd=tmp_path, env=offline)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"joint_blocks.0.a.weight": [2], "context_embedder.weight_scale": []}, "already quantised"),
        (
            {"double_blocks.0.a": [2], "img_in.weight": [6144], "single_stream_modulation.lin.w": [2]},
            "other than klein",
        ),
        ({"noise_refiner.0.a.weight": [2], "cap_pad_token": [2]}, "doesn't say whether it is Turbo"),
        ({"context_embedder.weight": [2]}, "is a transformer from a diffusers folder"),
        ({"lora_unet_conv_in.lora_down.weight": [2]}, "is a LoRA, not a whole model; pass it with --lora"),
        ({"decoder.conv_in.weight": [2]}, "pass it with --vae"),
        ({"control_model.input_hint_block.0.weight": [2]}, "pass it with --controlnet"),
        ({"emb_params": [2]}, "pass it with --embedding"),
        ({"emp_params": [2]}, "pass it with --embedding"),
        ({FIRST_LAYER: [2, 4, 3, 3], "edm_vpred.sigma_max": []}, "it is CosXL"),
        (APPLE_DOUBLE, "is macOS's notes on a file"),
        ({"embeddings.word_embeddings.weight": [2]}, "holds no UNet"),
        (b"", "not a whole .safetensors file"),
        (b"\n<!DOCTYPE html><html>", "is a web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PK\x03\x04" + bytes(60), "is a pickle"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, content, words):
    path = tmp_path / "model.safetensors"
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        write_checkpoint(path, content)
    with pytest.raises(ExportError, match=words):
        open_source(str(path))


def test_a_download_that_was_cut_short_is_named(model):
    path = next(model.glob("unet/*.safetensors"))
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(ExportError, match="download it again"):
        open_source(str(model))


def test_pickles_need_consent_and_their_code_is_never_run(model, tmp_path):
    plain = next(model.glob("vae/*.safetensors"))
    weights = safetensors.torch.load_file(plain)
    torch.save(weights, plain.with_suffix(".bin"))
    plain.unlink()
    with pytest.raises(ExportError, match=r"is a pickle.*--allow-pickle"):
        open_source(str(model))
    vae = loading.load_base_component(
        "vae", open_source(str(model), SourceOptions(allow_pickle=True)).components["vae"]
    )
    assert vae.decoder.conv_in.weight.equal(weights["decoder.conv_in.weight"].float())

    torch.save({"state_dict": weights, "callback": Trap(tmp_path / "sprung")}, tmp_path / "model.ckpt")
    with pytest.raises(ExportError, match="never run"):
        open_source(str(tmp_path / "model.ckpt"), SourceOptions(allow_pickle=True))
    assert not (tmp_path / "sprung").exists()


@pytest.fixture
def trainers_classes(monkeypatch):
    """Of a library that is gone when the file is read."""
    module = types.ModuleType("pytorch_lightning")
    for name, bases in (("ModelCheckpoint", ()), ("AttributeDict", (dict,))):
        setattr(module, name, type(name, bases, {"__module__": module.__name__}))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def test_a_lightning_checkpoint_is_read_and_none_of_it_is_run(trainers_classes, tmp_path):
    class Writes:
        def __reduce__(self):
            return shutil.copyfile, (__file__, str(tmp_path / "sprung"))

    weights = safetensors.torch.load_file(MODEL_FOLDER / "vae/diffusion_pytorch_model.safetensors")
    callback = trainers_classes.ModelCheckpoint()
    callback.best = np.float64(0.5)
    content = {
        "state_dict": weights,
        "callbacks": {trainers_classes.ModelCheckpoint: {"score": np.float32(1), "dirpath": tmp_path}},
        "hyper_parameters": trainers_classes.AttributeDict(rate=np.ones(2), flags=argparse.Namespace(seed=1)),
        "loops": [callback, collections.defaultdict(list, a=[1]), Writes()],
    }
    torch.save(content, tmp_path / "last.ckpt")
    del sys.modules["pytorch_lightning"]
    source = open_source("demo", SourceOptions(vae=str(tmp_path / "last.ckpt"), allow_pickle=True))
    loaded = loading.load_base_component("vae", source.components["vae"]).state_dict()
    assert all(loaded[key].equal(weight.float()) for key, weight in weights.items())
    assert not (tmp_path / "sprung").exists()


def test_macos_files_beside_the_weights_change_nothing(model):
    for path in list(model.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(APPLE_DOUBLE)
    source, clean = open_source(str(model)), open_source("demo")
    for name, component in source.components.items():
        assert source.digest(name) == clean.digest(name) and loading.load_base_component(name, component)
    assert load_vocabulary(source, "text_encoder").tokenizer("a red circle").input_ids


def test_a_vae_file_with_the_old_names_of_attention(tmp_path):
    weights, old = safetensors.torch.load_file(MODEL_FOLDER / "vae/diffusion_pytorch_model.safetensors"), {}
    for key, weight in weights.items():
        for today, once in (("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn")):
            key = key.replace(today, once)
        old[key] = weight
    assert old.keys() != weights.keys()
    safetensors.torch.save_file(old, tmp_path / "old.safetensors")
    source = open_source("demo", SourceOptions(vae=str(tmp_path / "old.safetensors")))
    loaded = loading.load_base_component("vae", source.components["vae"]).state_dict()
    assert all(loaded[key].equal(weight.float()) for key, weight in weights.items())


def test_weights_that_the_config_has_no_place_for_are_not_dropped(model):
    path = next(model.glob("unet/*.safetensors"))
    weights = safetensors.torch.load_file(path) | {"time_embedding.cond_proj.weight": torch.ones(2, 2)}
    safetensors.torch.save_file({key: weight.clone() for key, weight in weights.items()}, path, {"format": "pt"})
    for half in (False, True):
        with pytest.raises(ExportError, match=r"no place for, such as time_embedding\.cond_proj"):
            loading.load_base_component("unet", open_source(str(model)).components["unet"], half)


@pytest.mark.parametrize(
    ("name", "mark", "words"),
    [("control_v11e_sd15_shuffle", "a", "Shuffle"), ("canny", "difference", "only a ControlNet's difference")],
)
def test_a_controlnet_file_that_would_give_wrong_images_is_rejected(tmp_path, name, mark, words):
    path = write_checkpoint(tmp_path / f"{name}.safetensors", {"input_hint_block.0.weight": [2], mark: []})
    with pytest.raises(ExportError, match=words):
        open_source("demo", SourceOptions(controlnet=str(path)))


@pytest.mark.parametrize(
    "change", [{"_class_name": ["pipeline", "Mine"]}, {"unet": ["my_unet", "UNet2DConditionModel"]}]
)
def test_a_models_own_code_is_refused(model, change):
    index = model / "model_index.json"
    index.write_text(json.dumps({**json.loads(index.read_text()), **change}))
    with pytest.raises(ExportError, match="code of its own, which is never run"):
        open_source(str(model))


def test_fp16_variants_and_a_vae_file(model, tmp_path):
    for plain in list(model.glob("*/*.safetensors")):
        halves = {key: (2 * weight).half() for key, weight in safetensors.torch.load_file(plain).items()}
        safetensors.torch.save_file(halves, plain.with_suffix(".fp16.safetensors"), {"format": "pt"})

    def weight(name, **source_options):
        return next(
            loading.load_base_component(
                name, open_source(str(model), SourceOptions(**source_options)).components[name]
            ).parameters()
        )

    doubled = {name: (2 * weight(name)).half().float() for name in ("text_encoder", "vae")}
    assert weight("text_encoder", variant="fp16").equal(doubled["text_encoder"])
    assert weight("vae", vae=str(next(model.glob("vae/*.fp16.safetensors")))).equal(doubled["vae"])
    with pytest.raises(ExportError, match="no bf16 variant"):
        weight("vae", variant="bf16")
    (model / "vae/diffusion_pytorch_model.safetensors").unlink()
    assert weight("vae").equal(doubled["vae"])


@pytest.mark.parametrize(("keys", "configs"), [("sd1-kohya", "sd15"), ("sdxl-kohya", "sdxl-base")])
def test_a_lora_on_every_layer_that_kohya_names_finds_its_place(test_data, tmp_path, keys, configs):
    source, shapes = read_pipeline(Folder("model", test_data / "architectures" / configs)), {}
    for key, shape in true_shapes(test_data, keys).items():
        if key.startswith(("unet.", "te")) and len(shape) > 1 and ".embeddings." not in key:
            name = "lora_" + key.removesuffix(".weight").replace(".", "_")
            shapes |= {f"{name}.lora_down.weight": [1, math.prod(shape[1:])], f"{name}.lora_up.weight": [shape[0], 1]}
    path = write_checkpoint(tmp_path / "all.safetensors", shapes)
    changes = read_lora(path, source)
    assert sum(len({change.layer for change in each}) for each in changes.values()) == len(shapes) // 2 > 300
    with pytest.raises(ExportError, match="another family"):
        read_lora(path, read_pipeline(Folder("model", test_data / "architectures/sd21")))


@pytest.mark.parametrize(("keys", "configs"), [("sd1-ldm", "sd15"), ("sdxl-sgm", "sdxl-base")])
def test_a_lora_that_comfyui_extracted_from_a_whole_unet_finds_its_place(test_data, tmp_path, keys, configs):
    source, shapes = read_pipeline(Folder("model", test_data / "architectures" / configs)), {}
    for key, shape in true_shapes(test_data, keys).items():
        name, _, kind = key.removeprefix("model.").rpartition(".")
        if name.startswith("diffusion_model.") and len(shape) > 1:
            shapes |= {f"{name}.lora_down.weight": [1, *shape[1:]], f"{name}.lora_up.weight": [shape[0], 1]}
        elif name.startswith("diffusion_model."):
            shapes[f"{name}.diff_b" if kind == "bias" else f"{name}.diff"] = shape
    changes = read_lora(write_checkpoint(tmp_path / "all.safetensors", shapes), source)["unet"]
    layers = {
        name.rpartition(".")[0]
        for name, _ in loading.empty_component("unet", source.components["unet"]).named_parameters()
    }
    assert sorted(change.layer for change in changes) == sorted(layers)


def test_loras_in_older_formats_and_those_that_cannot_be_fused(tmp_path):
    def read(shapes):
        return read_lora(write_checkpoint(tmp_path / "lora.safetensors", shapes), open_source("demo"))

    attention, text = "mid_block.attentions.0.transformer_blocks.0.attn1", "encoder.layers.0.self_attn"
    for name, width, layer in (
        (f"{attention}.processor.to_out_lora", 64, f"{attention}.to_out.0"),
        (f"unet.{attention}.to_q.lora", 64, f"{attention}.to_q"),
        (f"text_encoder.text_model.{text}.to_k_lora", 32, f"{text}.k_proj"),
        (f"text_encoder.text_model.{text}.out_proj.lora_linear_layer", 32, f"{text}.out_proj"),
    ):
        [[change]] = read({f"{name}.down.weight": [2, width], f"{name}.up.weight": [width, 2]}).values()
        assert (change.layer, change.scale) == (layer, 1)
    for key, words in (("a.hada_w1_a", "only half"), ("a.lora_up.weight", "only half"), ("a.bias", "not a LoRA")):
        with pytest.raises(ExportError, match=words):
            read({key: [2, 2]})


@pytest.mark.parametrize(
    "flag", ["--lora=absent.safetensors", "--lora={}:much", "--native-size=9x8", "--guidance-scale=nan"]
)
def test_a_wrong_flag_is_named(flag, tmp_path):
    flag = flag.format(MODEL_FOLDER / "model_index.json")
    assert flag.partition("=")[0] in error_of("export", "--model", "demo", flag, status=2, cwd=tmp_path)


def test_sd15s_safety_checker_loads_under_the_names_that_it_was_saved_with(test_data, tmp_path):
    config = json.loads((test_data / "architectures/sd15/safety_checker/config.json").read_text())
    for vision in filter(None, (config["vision_config"], config.get("vision_config_dict"))):
        vision |= {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    saved = StableDiffusionSafetyChecker(CLIPConfig.from_pretrained(tmp_path)).state_dict()
    old = {re.sub(r"^(vision_model\.)+", "vision_model.vision_model.", key): value for key, value in saved.items()}
    old["vision_model.vision_model.embeddings.position_ids"] = torch.arange(257)[None]
    safetensors.torch.save_file(old, tmp_path / "model.safetensors", {"format": "pt"})
    loaded = loading.load_base_component("safety_checker", Component("sd15", config, (tmp_path / "model.safetensors",)))
    assert all(value.equal(saved[key]) for key, value in loaded.state_dict().items())
