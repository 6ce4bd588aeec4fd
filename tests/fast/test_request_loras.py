"""LoRAs that each request chooses, on the PyTorch engine. tests/loras/ has the other engines, and real Triton."""

import gzip
import json
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from sdtriton.client import InvalidRequestError
from sdtriton.client.loras import format_loras, parse_loras
from sdtriton.export.errors import ExportError
from sdtriton.export.models.describe import describe_pipeline
from sdtriton.export.settings import ExportSettings, SourceOptions
from sdtriton.export.sources.adapters.lora import LoraFile
from sdtriton.export.sources.adapters.lora_layers import layers_of
from sdtriton.export.sources.adapters.request_loras import read_factors
from sdtriton.export.sources.folders import Folder, read_pipeline
from sdtriton.export.targets import cpu
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.generation import generate
from sdtriton.pipeline.loras.cache import LoraCache
from sdtriton.pipeline.loras.files import StoredLora
from sdtriton.pipeline.loras.inputs import PipelineLoras
from support.families import build_controlnet, build_family
from support.in_process import load_in_process
from support.loras import MIXES, PeftOracle, draw_in_one_batch, store, write_loras
from support.pictures import TOLERANCE, difference, make_photo
from support.true_models import copy_configs, write_checkpoint

REQUEST = {"prompt": "a red circle", "seed": 3, "steps": 3}


@pytest.fixture(scope="module")
def pipeline():
    return load_in_process(lora_rank=16)


@pytest.fixture
def files(made_once):
    return made_once("demo-loras", write_loras)


@pytest.fixture
def folder(pipeline, files, tmp_path):
    return store(pipeline.manifest, tmp_path, *files.iterdir())


def test_sdxl_with_a_different_mix_for_each_picture_of_a_batch(made_once, tmp_path):
    model = made_once("sdxl", lambda folder: build_family("sdxl", folder))
    write_loras(tmp_path / "files", model)
    pipeline, oracle = load_in_process(model, lora_rank=16), PeftOracle(tmp_path / "files", model)
    requests = [{**REQUEST, "loras": mix, "guidance_scale": 3} for mix in MIXES]
    ours = draw_in_one_batch(pipeline, store(pipeline.manifest, tmp_path, *(tmp_path / "files").iterdir()), requests)
    for picture, request in zip(ours, requests, strict=True):
        assert difference(picture, oracle.draw(**request)) <= TOLERANCE
        assert not request["loras"] or difference(picture, ours[MIXES.index("")]) > 5 * TOLERANCE


def test_with_a_controlnet_and_approximations_a_lora_does_what_fusing_it_does(made_once, tmp_path):
    model = made_once("sd1", lambda folder: build_family("sd1", folder))
    build_controlnet(model, tmp_path / "controlnet")
    write_loras(tmp_path / "files", model)
    options, locon = SourceOptions(controlnet=str(tmp_path / "controlnet")), tmp_path / "files/locon.safetensors"
    request = {**REQUEST, "control_image": make_photo(40, 56), "cache_interval": 2, "guidance_cutoff": 0.5}
    pipeline = load_in_process(model, options, lora_rank=4)
    (ours,) = draw_in_one_batch(pipeline, store(pipeline.manifest, tmp_path, locon), [{**request, "loras": "locon:2"}])
    assert difference(ours, load_in_process(model, replace(options, loras=((locon, 2),))).draw(**request)) <= TOLERANCE


def test_a_prompt_is_encoded_again_only_for_loras_that_change_the_text_encoder(pipeline, folder):
    chunks = []

    def counted(inputs, outputs=("output",)):
        chunks.append(len(inputs["token_ids"]))
        return pipeline.engines["text_encoder"].run(inputs, outputs)

    counting = replace(pipeline, engines=pipeline.engines | {"text_encoder": SimpleNamespace(run=counted)})
    mixes = ["", "unet-only", "style", "style,locon", "style:0.5", "style:0"]
    draw_in_one_batch(counting, folder, [{**REQUEST, "steps": 1, "loras": mix} for mix in mixes])
    # Three different encoders, each with a prompt and a negative one, and at most four chunks in a call.
    assert chunks == [4, 2]


def test_a_tag_in_the_prompt_is_the_same_as_the_input_and_info_can_be_sent_back(pipeline):
    tagged = pipeline.job("a (red:1.2) <lora:style:.5>circle<lyco:locon>", prompt_syntax="a1111", loras="text-only")
    plain = pipeline.job("a (red:1.2) circle", prompt_syntax="a1111", loras=" text-only , style : 0.5,locon,")
    assert tagged.params.loras == plain.params.loras == "text-only:1,style:0.5,locon:1"
    assert (tagged.token_ids == plain.token_ids).all()
    again = pipeline.job(tagged.params.prompt, prompt_syntax="a1111", loras=tagged.params.loras)
    assert again.params.loras == tagged.params.loras


@given(st.dictionaries(st.sampled_from(["a", "B_2.0-x", "3"]), st.floats(-100, 100)))
def test_any_selection_is_read_back_from_its_text(selection):
    assert parse_loras(format_loras(selection)) == selection


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"loras": "../sd/style"}, "for a LoRA's name"),
        ({"loras": "style:nan"}, "one scale, from -100 to 100"),
        ({"loras": "style:"}, "one scale"),
        ({"loras": "style:0,5"}, "has 5, and the pipeline has no such LoRA"),
        ({"loras": "style,style"}, "twice"),
        ({"loras": ",".join(map(str, range(33)))}, "at most 32"),
        ({"loras": "absent:0"}, "no such LoRA"),
        ({"prompt": "<lora:style:1>"}, "set prompt_syntax to a1111"),
        ({"prompt": "<lora:style:1", "prompt_syntax": "a1111"}, "has a tag"),
        ({"prompt": "<lora:style:1:0.5>", "prompt_syntax": "a1111"}, "one scale"),
        ({"prompt": "<lora:style:1>", "prompt_syntax": "a1111", "loras": "style:2"}, "give it once"),
        ({"negative_prompt": "<lora:style:1>", "prompt_syntax": "a1111"}, "^negative_prompt has a tag"),
    ],
)
def test_a_wrong_choice_is_refused(pipeline, folder, inputs, words):
    with pytest.raises(InvalidRequestError, match=words):
        PipelineLoras(pipeline.manifest, folder, Device()).open(pipeline.job(**inputs).params.loras)


def test_loras_that_a_later_export_cannot_apply_are_refused(pipeline, folder):
    layout, selection = pipeline.manifest.architecture.loras, {"style": 1, "locon": 1}
    folder.file_of("cut").write_bytes(folder.file_of("style").read_bytes()[:-9])
    without_resnets = {name: layers for name, layers in layout.inputs.items() if name != "resnet_lora"}
    for other_layout, chosen, words in (
        (replace(layout, max_rank=6), selection, r"at most 6 in all, not 7 \(style has 4, locon has 3\)"),
        (replace(layout, inputs=without_resnets), selection, "locon, which was added for another model"),
        (None, selection, "exported with --lora-rank"),
        (layout, {"cut": 1}, "damaged"),
    ):
        with pytest.raises(InvalidRequestError, match=words):
            folder.open_selected(chosen, other_layout)


def test_a_name_that_is_given_to_another_file_draws_with_that_one(pipeline, folder):
    loras = PipelineLoras(pipeline.manifest, folder, Device())

    def draw(name):
        return generate(pipeline.job(**REQUEST, loras=name), pipeline.manifest, pipeline.engines, Device(), loras)

    before, other = draw("style"), draw("text-only")
    folder.file_of("text-only").replace(folder.file_of("style"))
    assert difference(draw("style"), other) == 0 < difference(before, other)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_caches_keep_to_their_sizes_and_read_a_removed_file_again(pipeline, folder, device):
    layout = pipeline.manifest.architecture.loras
    loras = [StoredLora(folder.file_of(name)) for name in ("unet-only", "style", "locon")]
    size = 8 * layout.widths["attention_lora"] * 4
    cache = LoraCache(layout, Device(device), host_bytes=2 * size, device_bytes=size + size // 2)
    first = cache.on_device(loras[0])
    assert cache.on_device(loras[0]) is first and first["attention_lora"].device.type == device
    on_host = cache.on_host(loras[0])
    folder.file_of("unet-only").unlink()
    for lora in loras[1:]:
        cache.on_device(lora)
    assert cache.on_device(loras[0]) is not first
    assert cache.on_host(loras[0]) is not on_host
    torch.testing.assert_close(cache.on_host(loras[0]), on_host)


def test_a_small_trained_factor_keeps_its_precision_in_fp16(pipeline, tmp_path):
    name, layout = "lora_te_text_model_encoder_layers_0_mlp_fc1", pipeline.manifest.architecture.loras
    layer = layout.layers["text_encoder.encoder.layers.0.mlp.fc1"]
    down, up = torch.randn(8, layer.weight_shape[1]) / 30, torch.randn(layer.weight_shape[0], 8) / 1e4
    tensors = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(0.08)}
    safetensors.torch.save_file({f"{name}.{key}": each for key, each in tensors.items()}, tmp_path / "a.safetensors")
    lora = StoredLora(store(pipeline.manifest, tmp_path, tmp_path / "a.safetensors").file_of("a"))
    held = LoraCache(replace(layout, dtype="float16"), Device(), 10**7, 0).on_host(lora)["text_lora"].float()
    expected = 0.01 * up @ down
    assert (held[:, layer.up].T @ held[:, layer.down] - expected).norm() < 1e-3 * expected.norm()


def test_a_tucker_locon_is_served_as_it_is_fused(pipeline, tmp_path):
    outputs, inputs, *_ = pipeline.manifest.architecture.loras.layers["unet.mid_block.resnets.0.conv1"].weight_shape
    torch.manual_seed(0)
    shapes = {"down": (2, inputs, 1, 1), "mid": (2, 2, 3, 3), "up": (outputs, 2, 1, 1)}
    down, core, up = tensors = [0.3 * torch.randn(shape) for shape in shapes.values()]
    keys = [f"lora_unet_mid_block_resnets_0_conv1.lora_{part}.weight" for part in shapes]
    safetensors.torch.save_file(dict(zip(keys, tensors, strict=True)), tmp_path / "a.safetensors")
    (factors,) = read_factors(tmp_path / "a.safetensors", pipeline.manifest.architecture, "sd", False).values()
    pixels, conv = torch.randn(1, inputs, 5, 5), torch.nn.functional.conv2d
    weight = torch.from_numpy(factors.up @ factors.down).view(outputs, inputs, 3, 3)
    torch.testing.assert_close(conv(pixels, weight), conv(conv(conv(pixels, down), core), up), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("added", "words"),
    [
        (
            {"lora_unet_conv_in.diff_b": torch.ones(32)},
            "changes biases or whole weights too.*`ops export --name NAME --lora",
        ),
        ({"bundle_emb.word.string_to_param.*": torch.ones(1, 32)}, "textual inversions.*--lora"),
        ({"lora_unet_nowhere.lora_up.weight": torch.ones(2, 2)}, "only half"),
        ({"lora_te_text_model_encoder_layers_0_mlp_fc1.alpha": torch.tensor(math.nan)}, "NaN"),
        ({"lora_te_text_model_encoder_layers_0_mlp_fc1.lora_up.weight": torch.ones(7, 4)}, "another family"),
    ],
)
def test_a_file_is_refused_whole_if_any_tensor_cannot_be_applied(pipeline, files, tmp_path, added, words):
    safetensors.torch.save_file(safetensors.torch.load_file(files / "style.safetensors") | added, tmp_path / "a")
    with pytest.raises(ExportError, match=words):
        read_factors(tmp_path / "a", pipeline.manifest.architecture, "sd", False)


def shape_for(ending, weight):
    """For the lists that have only names."""
    outputs, inputs = weight[0], math.prod(weight[1:])
    shapes = {
        "alpha": [],
        "dora_scale": [outputs, 1],
        "lokr_w1": [4, 4],
        "lokr_w2": [outputs // 4, weight[1] // 4, *weight[2:]],
    }
    if ending.endswith(("_a", "up.weight")):
        return [outputs, 2]
    return shapes.get(ending, [2, inputs])


@pytest.mark.parametrize(
    ("configs", "listings"),
    [
        ("sd15", {"sd15-kohya.json": None, "sd15-locon.names.json": None}),
        (
            "sdxl-base",
            {
                "sdxl-kohya.json.gz": None,
                "sdxl-dora.names.json.gz": "DoRA",
                "sdxl-lycoris-loha.names.json.gz": "LoHa",
                "sdxl-lycoris-lokr.names.json.gz": "LoKr",
                "sdxl-simpletuner-lokr.part.json": "LoKr",
            },
        ),
    ],
)
def test_real_files_can_all_be_fused_and_the_plain_ones_served(test_data, tmp_path, configs, listings):
    source = read_pipeline(Folder("model", copy_configs(test_data, configs, tmp_path / "model")))
    model, settings = layers_of(source), ExportSettings(cpu.TARGET, "torch", "fp32", lora_rank=128)
    architecture = describe_pipeline(source, "sd", settings).architecture
    components = {"unet": "unet", "te": "text_encoder", "te1": "text_encoder", "te2": "text_encoder_2"}
    for listing, kind in listings.items():
        with (gzip.open if listing.endswith(".gz") else open)(test_data / "lora-keys" / listing) as file:
            shapes = json.load(file)
        for key in [key for key, shape in shapes.items() if shape is None]:
            (_, component, name), ending = key.partition(".")[0].split("_", 2), key.partition(".")[2]
            shapes[key] = shape_for(ending, model.find(components[component], name).weight_shape)
        path, layer_count = (
            write_checkpoint(tmp_path / "a.safetensors", shapes),
            len({key.split(".")[0] for key in shapes}),
        )
        assert (
            sum(len({each.layer for each in updates}) for updates in LoraFile(path).place_in(model).values())
            == layer_count
        )
        if kind:
            with pytest.raises(ExportError, match=f"is a {kind}, so .* `ops export --name NAME --lora"):
                read_factors(path, architecture, "sd", False)
        else:
            assert len(read_factors(path, architecture, "sd", False)) == layer_count
