import json
import math
import os
import re
import shutil

import pytest
import safetensors.torch
import torch
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from transformers import CLIPConfig

from sdtriton.export.demo import MODEL_FOLDER
from sdtriton.export.errors import ExportError
from sdtriton.export.family import detect_family
from sdtriton.export.sources import Extras, loading, open_source
from sdtriton.export.sources.checkpoints import config_id
from sdtriton.export.sources.folders import Folder, read_pipeline
from sdtriton.export.sources.lora import read_lora
from sdtriton.export.sources.source import Part
from sdtriton.export.sources.vocabulary import load_vocabulary
from support.commands import error_of
from support.true_models import copy_configs, true_shapes, write_checkpoint

FIRST_LAYER = "model.diffusion_model.input_blocks.0.0.weight"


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
    source = open_source(str(path), Extras(config=str(copy_configs(test_data, configs, tmp_path / "configs"))))

    def weightless(path, prefixes):
        return {key: torch.empty(shape, device="meta") for key, shape in shapes.items() if key.startswith(prefixes)}

    monkeypatch.setattr(loading, "read_tensors", weightless)
    counts = {name: loading.load_part(name, part).num_parameters() for name, part in source.parts.items()}
    assert (counts["unet"], counts["vae"]) == ({"sd15": 859_520_964, "sdxl-base": 2_567_463_684}[configs], 83_653_863)
    shapes.pop(next(key for key in shapes if "middle_block.1.proj_in.weight" in key))
    with pytest.raises(ExportError, match=r"lacks weights .* mid_block\.attentions\.0\.proj_in"):
        loading.load_part("unet", source.parts["unet"])


def test_a_checkpoints_family_is_told_from_its_header(test_data, tmp_path):
    sd1, sdxl = true_shapes(test_data, "sd1-ldm"), true_shapes(test_data, "sdxl-sgm")
    sd2 = {key: [320, 1024] if key.endswith("attn2.to_k.weight") else shape for key, shape in sd1.items()}
    for label, shapes, ending in (
        ("a", sd1, "v1-5"),
        ("a", {**sd1, FIRST_LAYER: [320, 9, 3, 3]}, "stable-diffusion-inpainting"),
        ("a", {**sd1, FIRST_LAYER: [320, 8, 3, 3]}, "instruct-pix2pix"),
        ("v2-1_768-ema-pruned", sd2, "2-1"),
        ("v2-1_512-ema-pruned", sd2, "2-1-base"),
        ("a", sdxl, "xl-base-1.0"),
    ):
        assert config_id(label, shapes).endswith(ending)

    extras = Extras(config=str(copy_configs(test_data, "sdxl-base", tmp_path / "configs")))
    marked = write_checkpoint(tmp_path / "a.safetensors", {**sdxl, "v_pred": [0], "ztsnr": [0]})
    family = detect_family(open_source(str(marked), extras))
    assert family.title == "SDXL (v-prediction)" and family.scheduler_config["rescale_betas_zero_snr"]
    with pytest.raises(ExportError, match="pass another --config"):
        open_source(str(write_checkpoint(tmp_path / "b.safetensors", sd1)), extras)
    without_vae = {key: shape for key, shape in sdxl.items() if not key.startswith("first_stage")}
    with pytest.raises(ExportError, match="has no vae; pass one with --vae"):
        open_source(str(write_checkpoint(tmp_path / "c.safetensors", without_vae)), extras)
    offline = {**os.environ, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    assert "give --config a folder" in error_of("export", "--model", marked, cwd=tmp_path, env=offline)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"model.diffusion_model.joint_blocks.0.x_block.attn.qkv.weight": [2]}, "it is Stable Diffusion 3"),
        ({"double_blocks.0.img_attn.qkv.weight": [2]}, "it is Flux"),
        ({"lora_unet_conv_in.lora_down.weight": [2]}, "is a LoRA, not a whole model; pass it with --lora"),
        ({"decoder.conv_in.weight": [2]}, "pass it with --vae"),
        ({"control_model.input_hint_block.0.weight": [2]}, "pass it with --controlnet"),
        ({"emb_params": [2]}, "pass it with --embedding"),
        ({"embeddings.word_embeddings.weight": [2]}, "holds no UNet"),
        (b"", "not a whole .safetensors file"),
        (b"\n<!DOCTYPE html><html>", "is a web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PK\x03\x04" + bytes(60), "is a pickle"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, content, words):
    path = tmp_path / "model.safetensors"
    path.write_bytes(content) if isinstance(content, bytes) else write_checkpoint(path, content)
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
    vae = loading.load_part("vae", open_source(str(model), Extras(allow_pickle=True)).parts["vae"])
    assert vae.decoder.conv_in.weight.equal(weights["decoder.conv_in.weight"].float())

    torch.save({"state_dict": weights, "callback": Trap(tmp_path / "sprung")}, tmp_path / "model.ckpt")
    with pytest.raises(ExportError, match="never run"):
        open_source(str(tmp_path / "model.ckpt"), Extras(allow_pickle=True))
    assert not (tmp_path / "sprung").exists()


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

    def weight(name, **extras):
        return next(loading.load_part(name, open_source(str(model), Extras(**extras)).parts[name]).parameters())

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
    for key, words in (("a.hada_w1_a", "is a LoHa"), ("a.lora_up.weight", "only half"), ("a.bias", "not a LoRA")):
        with pytest.raises(ExportError, match=words):
            read({key: [2, 2]})


def test_an_embeddings_word(tmp_path):
    def words(name, shapes, word=None):
        extras = Extras(embeddings=((write_checkpoint(tmp_path / f"{name}.safetensors", shapes), word),))
        return load_vocabulary(open_source("demo", extras), "text_encoder").words

    assert words("learned_embeds", {"<toy>": [32]}) == ["<toy>"]
    assert words("EasyNegative", {"emb_params": [8, 32]}) == ["EasyNegative"]
    assert words("red", {"emb_params": [1, 32]}, "my-red") == ["my-red"]
    with pytest.raises(ExportError, match="already knows the word 'red'"):
        words("red", {"emb_params": [1, 32]})
    with pytest.raises(ExportError, match="another family"):
        words("xl", {"clip_l": [2, 32], "clip_g": [2, 32]})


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
    loaded = loading.load_part("safety_checker", Part("sd15", config, (tmp_path / "model.safetensors",)))
    assert all(value.equal(saved[key]) for key, value in loaded.state_dict().items())
