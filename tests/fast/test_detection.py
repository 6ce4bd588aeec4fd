from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from transformers import CLIPTokenizer

from sdtriton.export.describe import describe_pipeline
from sdtriton.export.errors import ExportError
from sdtriton.export.family import detect_family
from sdtriton.export.settings import Overrides, Settings
from sdtriton.export.sources.folders import Folder, read_pipeline
from sdtriton.export.sources.source import Part, read_config
from sdtriton.export.sources.supported import check_controlnet
from sdtriton.export.targets import cpu
from sdtriton.pipeline.text.prompts import PromptTokenizer
from support.true_models import copy_configs

# The title, native side, steps, guidance, the UNet's channels, the text's width, its conditions, and a safety checker.
EXPECTED = {
    "sd15": ("SD 1.x", 512, 30, 7.5, 4, 768, 0, True),
    "sd15-inpainting": ("SD 1.x inpainting", 512, 30, 7.5, 9, 768, 0, True),
    "sd21": ("SD 2.x (v-prediction)", 768, 30, 7.5, 4, 1024, 0, False),
    "sd2-inpainting": ("SD 2.x inpainting", 512, 30, 7.5, 9, 1024, 0, False),
    "sdxl-base": ("SDXL", 1024, 30, 5, 4, 2048, 1286, False),
    "sdxl-inpainting": ("SDXL inpainting", 1024, 30, 5, 9, 2048, 1286, False),
    "sdxl-turbo": ("SDXL Turbo", 512, 4, 1, 4, 2048, 1286, False),
    "lcm-dreamshaper-v7": ("SD 1.x LCM", 768, 4, 8, 4, 768, 256, True),
}


@pytest.fixture
def configs(test_data, tmp_path):
    # Under a name that gives nothing away.
    return lambda name: read_pipeline(Folder("model", copy_configs(test_data, name, tmp_path / name)))


def describe(source, folder):
    return describe_pipeline(source, "sd", Settings(cpu.TARGET, "onnxruntime", "fp32"), folder)


def test_no_architecture_is_left_out(test_data):
    names = {path.parent.name for path in test_data.glob("architectures/*/model_index.json")}
    assert names == EXPECTED.keys()


@pytest.mark.parametrize("name", EXPECTED)
def test_each_architecture_is_told_from_its_configs(configs, tmp_path, name):
    manifest = describe(configs(name), tmp_path)
    found, defaults = manifest.architecture, manifest.defaults
    assert (
        *(manifest.family, found.native_width, defaults.steps, defaults.guidance_scale),
        *(found.unet_channels, found.text_width, sum(found.condition_widths), bool(found.screen)),
    ) == EXPECTED[name]


def test_a_controlnet_suits_only_its_own_family(configs, test_data):
    controlnet = Part("canny", read_config("canny", test_data / "architectures/controlnet-sd15-canny", "config.json"))
    for name in ("sd15", "sd15-inpainting", "lcm-dreamshaper-v7"):
        check_controlnet(configs(name), controlnet)
    for name in ("sd21", "sdxl-base"):
        with pytest.raises(ExportError, match="another family"):
            check_controlnet(configs(name), controlnet)


@pytest.mark.parametrize(
    ("label", "lora", "flags", "expected"),
    [
        ("sdxl_lightning_8step.safetensors", None, {}, ("SDXL Lightning", 1024, 8, 1, "EulerDiscrete", "trailing")),
        ("sd_xl_turbo_1.0_fp16.safetensors", None, {}, ("SDXL Turbo", 512, 4, 1, "EulerAncestralDiscrete", "trailing")),
        ("mine.safetensors", "lcm-lora-sdxl/weights.safetensors", {}, ("SDXL LCM", 1024, 4, 1, "LCM", "leading")),
        ("mine.safetensors", "lightning_bolts.safetensors", {}, ("SDXL", 1024, 30, 5, "EulerDiscrete", "leading")),
        ("turbojet.safetensors", None, {"distilled": "no"}, ("SDXL", 1024, 30, 5, "EulerDiscrete", "leading")),
        (
            "mine.safetensors",
            None,
            {"distilled": "lightning", "steps": 6, "guidance_scale": 0, "native_size": (768, 768)},
            ("SDXL Lightning", 768, 6, 0, "EulerDiscrete", "trailing"),
        ),
    ],
)
def test_a_checkpoints_distillation_is_told_by_name_or_flag(configs, label, lora, flags, expected):
    source = configs("sdxl-base")
    parts = {name: replace(part, is_checkpoint=True) for name, part in source.parts.items()}
    source = replace(source, label=label, parts=parts, loras=((Path(lora), 1),) if lora else ())
    family = detect_family(source, Overrides(**flags))
    assert (
        *(family.title, family.native_size[0], family.defaults.steps, family.defaults.guidance_scale),
        *(family.scheduler_class.removesuffix("Scheduler"), family.scheduler_config["timestep_spacing"]),
    ) == expected


@pytest.mark.parametrize("name", ["sd21", "sdxl-base"])
def test_token_ids_are_diffusers_on_all_of_partiprompts(configs, test_data, tmp_path, name):
    """SDXL's first tokenizer is SD 1.x's."""
    source = configs(name)
    ours = PromptTokenizer(tmp_path / "sd_prepare", describe(source, tmp_path))
    rows = (test_data / "prompts/PartiPrompts.tsv").read_text("utf-8").splitlines()[1:]
    prompts = [row.partition("\t")[0] for row in rows]
    assert len(prompts) == 1632
    theirs = [
        CLIPTokenizer.from_pretrained(folder)(prompts, padding="max_length", max_length=77, truncation=True).input_ids
        for folder in sorted(source.folder.glob("tokenizer*"))
    ]
    found = [ours.tokenize({"prompt": prompt})["token_ids"][0] for prompt in prompts]
    assert np.array_equal([chunks[0] for chunks in found], np.concatenate(theirs, axis=1))
    assert any(len(chunks) > 1 for chunks in found)
