"""Export detects a model's family, distillation and defaults, and rejects what it can't serve."""

from dataclasses import replace

import diffusers
import numpy as np
import pytest
from transformers import CLIPTokenizer

from sdtriton.export.errors import ExportError
from sdtriton.export.models.describe import describe_pipeline
from sdtriton.export.models.family import detect_family
from sdtriton.export.settings import ExportSettings, ModelOverrides
from sdtriton.export.sources import SourceOptions, open_source
from sdtriton.export.sources.folders import Folder, read_pipeline
from sdtriton.export.sources.source import Component, read_config
from sdtriton.export.sources.supported import check_controlnet, check_pipeline, check_vae
from sdtriton.export.targets import cpu
from sdtriton.pipeline.text.prompts import PromptTokenizer
from support.true_models import copy_configs, write_checkpoint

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
    return describe_pipeline(source, "sd", ExportSettings(cpu.TARGET, "onnxruntime", "fp32"), folder)


def test_no_architecture_is_left_out(test_data):
    names = {path.parent.name for path in test_data.glob("architectures/*/model_index.json")}
    assert names == EXPECTED.keys()


@pytest.mark.parametrize("name", EXPECTED)
def test_each_architecture_is_told_from_its_configs(configs, tmp_path, name):
    manifest = describe(configs(name), tmp_path)
    found, defaults = manifest.architecture, manifest.defaults
    assert (
        *(manifest.family, found.native_width, defaults.steps, defaults.guidance_scale),
        *(found.unet_channels, found.text_width, sum(found.condition_widths), bool(found.safety_checker)),
    ) == EXPECTED[name]


def test_a_controlnet_suits_only_its_own_family(configs, test_data):
    controlnet = Component(
        "canny", read_config("canny", test_data / "architectures/controlnet-sd15-canny", "config.json")
    )
    for name in ("sd15", "sd15-inpainting", "lcm-dreamshaper-v7"):
        check_controlnet(configs(name), controlnet)
    for name in ("sd21", "sdxl-base"):
        with pytest.raises(ExportError, match="another family"):
            check_controlnet(configs(name), controlnet)


def test_a_vae_suits_only_its_own_family(configs):
    sd1, sd2, sdxl = map(configs, ("sd15", "sd21", "sdxl-base"))
    check_vae(sd1, sd2.components["vae"])
    for model, other in ((sd1, sdxl), (sdxl, sd1)):
        with pytest.raises(ExportError, match="needs a VAE for"):
            check_vae(model, other.components["vae"])


def test_a_folder_with_cosxls_noise_schedule_is_refused(configs):
    with pytest.raises(ExportError, match="its scheduler is EDMEulerScheduler"):
        check_pipeline("cos", configs("sdxl-base").index | {"scheduler": ["diffusers", "EDMEulerScheduler"]})


@pytest.fixture
def detect(test_data, tmp_path):
    """From a single file with just enough tensors to be known by."""

    def run(name="mine", family="sdxl-base", header=None, marks=(), lora=None, lora_header=None, **flags):
        width = {"sd15": 768, "sd21": 1024, "sdxl-base": 2048}[family]
        shapes = {
            "model.diffusion_model.input_blocks.0.0.weight": [1, 4, 3, 3],
            "model.diffusion_model.attn2.to_k.weight": [1, width],
            **{f"{part}.a": [1] for part in ("first_stage_model", "cond_stage_model", "conditioner.embedders.1")},
            **dict(marks),
        }
        path, loras = write_checkpoint(tmp_path / f"{name}.safetensors", shapes, metadata=header), ()
        if lora:
            file = tmp_path / f"{lora}.safetensors"
            file.parent.mkdir(parents=True, exist_ok=True)
            loras = ((write_checkpoint(file, {"a": [1]}, metadata=lora_header), 1),)
        source_options, overrides = (
            SourceOptions(config=str(test_data / "architectures" / family), loras=loras),
            ModelOverrides(**flags),
        )
        return detect_family(open_source(str(path), source_options, overrides.prediction_type), overrides)

    return run


def summary(family):
    return (
        *(family.title, family.native_size[0], family.defaults.steps, family.defaults.guidance_scale),
        *(family.scheduler_class.removesuffix("Scheduler"), family.scheduler_config.get("timestep_spacing")),
    )


PLAIN = ("SDXL", 1024, 30, 5, "EulerDiscrete", "leading")
TURBO = ("SDXL Turbo", 512, 4, 1, "EulerAncestralDiscrete", "trailing")
LIGHTNING = ("SDXL Lightning", 1024, 8, 1, "EulerDiscrete", "trailing")
LCM = ("SDXL LCM", 1024, 4, 1, "LCM", "leading")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"name": "sdxl_lightning_8step"}, LIGHTNING),
        ({"name": "juggernautXL_Lightning8Steps"}, LIGHTNING),
        ({"lora": "sdxl_lightning_8step_lora"}, LIGHTNING),
        ({"name": "lightning_mcqueen", "lora": "sdxl_lightning_8step_lora"}, LIGHTNING),
        ({"name": "sd_xl_turbo_1.0_fp16"}, TURBO),
        ({"header": {"modelspec.architecture": "stable-diffusion-xl-turbo-v1"}}, TURBO),
        ({"name": "sd_xl_turbo_1.0", "lora": "dance_2step"}, TURBO),
        ({"lora": "lcm-lora-sdxl/weights"}, LCM),
        ({"lora": "LCM_LoRA_Weights_SDXL"}, LCM),
        ({"lora": "models--latent-consistency--lcm-lora-sdxl/snapshots/1a/pytorch_lora_weights"}, LCM),
        ({"marks": {"model.diffusion_model.time_embedding.cond_proj.weight": [1, 256]}}, (*LCM[:3], 8, *LCM[4:])),
        ({"name": "realcmix"}, PLAIN),
        ({"name": "hyperrealism-v2-step500", "lora": "style_1000steps"}, PLAIN),
        ({"lora": "lcm-lora-sdxl/detail"}, PLAIN),
        ({"lora": "lightning_bolts", "lora_header": {"ss_num_train_images": "40"}}, PLAIN),
        ({"name": "lightning_mcqueen", "distilled": "no"}, PLAIN),
        ({"lora": "Hyper-SDXL-8steps-lora", "distilled": "lightning"}, LIGHTNING),
        ({"lora": "Hyper-SDXL-8steps-CFG-lora", "steps": 30}, PLAIN),
        (
            {"distilled": "lightning", "steps": 6, "guidance_scale": 0, "native_size": (768, 768)},
            ("SDXL Lightning", 768, 6, 0, "EulerDiscrete", "trailing"),
        ),
    ],
)
def test_distillation_is_told_by_the_file_an_unmistakable_name_or_a_flag(detect, given, expected):
    assert summary(detect(**given)) == expected


@pytest.mark.parametrize(
    ("given", "flag"),
    [
        ({"name": "lightning_mcqueen"}, "--distilled lightning"),
        ({"name": "sdxl_lightning_mcqueen"}, "--distilled lightning"),
        ({"name": "lightning_mcqueen-v2-step500"}, "--distilled lightning"),
        ({"name": "dreamshaperXL_v21TurboDPMSDE"}, "--distilled turbo"),
        ({"name": "dreamshaper_8LCM"}, "--distilled lcm"),
        ({"lora": "lightning_bolts"}, "--distilled lightning"),
        ({"lora": "sdxl_lightning"}, "--distilled lightning"),
        ({"lora": "dmd2_sdxl_4step_lora"}, "--distilled"),
        ({"name": "realisticVision_v51HyperVAE"}, "--distilled"),
        ({"name": "noobaiXL_vPred10"}, "--prediction-type"),
        ({"header": {"modelspec.prediction_type": "v", "ss_v_parameterization": "False"}}, "--prediction-type"),
    ],
)
def test_a_hint_stops_the_export_and_names_the_flag(detect, given, flag):
    with pytest.raises(ExportError, match=flag):
        detect(**given)


def test_a_folders_or_an_ids_name_counts_as_a_files_does(configs):
    source = configs("sdxl-base")
    assert summary(detect_family(replace(source, label="lightning-ai/realcmix"))) == PLAIN
    # Its scheduler is still the base model's, as in a folder that was converted from a file.
    assert summary(detect_family(replace(source, label="sdxl_lightning_8step"))) == LIGHTNING
    with pytest.raises(ExportError, match="--distilled turbo"):
        detect_family(replace(source, label="me/turbo-snail"))
    assert summary(detect_family(replace(configs("sdxl-turbo"), label="me/turbo-snail"))) == TURBO


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"header": {"modelspec.prediction_type": "v"}}, "v_prediction"),
        ({"header": {"modelspec.predict_key": "v"}}, "v_prediction"),
        ({"header": {"ss_v_parameterization": "True"}}, "v_prediction"),
        ({"header": {"modelspec.prediction_type": "epsilon"}, "marks": {"v_pred": [0]}}, "v_prediction"),
        ({"header": {"modelspec.prediction_type": "epsilon"}, "name": "not_vpred"}, "epsilon"),
        ({"header": {"modelspec.prediction_type": "v"}, "prediction_type": "epsilon"}, "epsilon"),
        ({"name": "noobaiXL_vPred10", "prediction_type": "v_prediction"}, "v_prediction"),
        ({"name": "sdxl_lightning_1step_x0"}, "sample"),
    ],
)
def test_what_a_checkpoint_predicts(detect, given, expected):
    assert detect(**given).scheduler_config["prediction_type"] == expected


def test_a_prediction_that_is_not_known_is_refused(detect):
    with pytest.raises(ExportError, match="prediction_type is flow"):
        detect(header={"modelspec.prediction_type": "flow"})


def test_the_config_beside_a_checkpoint_counts(detect, tmp_path):
    (tmp_path / "mine.yaml").write_text('model:\n  params:\n    parameterization: "v"\n')
    assert detect(family="sd15").title == "SD 1.x (v-prediction)"
    (tmp_path / "mine.yaml").write_text("model:\n  params:\n    linear_start: 0.00085\n")
    assert summary(detect(family="sd21"))[:2] == ("SD 2.x", 512)


def test_stabilitys_own_files_of_sd2_are_known(detect):
    assert summary(detect("v2-1_512-ema-pruned", "sd21"))[:2] == ("SD 2.x", 512)
    assert summary(detect("v2-1_768-ema-pruned", "sd21"))[:2] == ("SD 2.x (v-prediction)", 768)
    assert summary(detect("sd_turbo", "sd21"))[:4] == ("SD 2.x Turbo", 512, 4, 1)


@pytest.mark.parametrize("given", [{"marks": {"ztsnr": [0]}}, {"header": {"ss_zero_terminal_snr": "True"}}])
def test_zero_terminal_snr_gets_a_scheduler_that_starts_from_pure_noise(detect, given):
    family = detect(family="sd15", prediction_type="v_prediction", **given)
    scheduler = getattr(diffusers, family.scheduler_class).from_config(family.scheduler_config)
    scheduler.set_timesteps(10)
    assert scheduler.alphas_cumprod[int(scheduler.timesteps[0])] < 1e-6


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
