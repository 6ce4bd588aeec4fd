"""A graph that would overflow in fp16 is found, and kept in fp32."""

import shutil

import pytest
import safetensors.torch
import torch

from sdtriton.export.demo import MODEL_FOLDER
from sdtriton.export.memory.planning import plan_export
from sdtriton.export.settings import ExportSettings
from sdtriton.export.sources import SourceOptions, open_source
from sdtriton.export.targets import cuda
from sdtriton.export.tracing.graphs import load_graph, stress_inputs
from sdtriton.export.tracing.overflow import FP16_SAFE_PEAK, peak_value
from sdtriton.export.tracing.precision import load_in_safe_precision
from sdtriton.model_repository.manifest_file import read_manifest
from support.commands import ops
from support.families import build_family


@pytest.fixture
def load(demo):
    return lambda graph, precision="fp32": load_graph(graph, open_source("demo"), demo.manifest.architecture, precision)


def test_what_truly_overflows_in_fp16_is_found(load):
    decoder = load("vae_decoder")
    assert peak_value(decoder) < FP16_SAFE_PEAK
    # A group norm follows, so in fp32 the picture stays finite, as with SDXL's VAE.
    decoder.model.decoder.up_blocks[0].upsamplers[0].conv.weight *= 30_000
    [inputs] = stress_inputs(decoder)
    assert decoder(*inputs).isfinite().all()
    assert peak_value(decoder) > FP16_SAFE_PEAK
    assert not decoder.half()(*inputs).isfinite().all()


@pytest.mark.parametrize(("factor", "overflows"), [(1, False), (300, True)])
def test_attention_scores_count(load, factor, overflows):
    unet = load("unet")
    attention = unet.model.mid_block.attentions[0].transformer_blocks[0].attn1
    attention.to_q.weight *= factor
    attention.to_k.weight *= factor
    assert (peak_value(unet) > FP16_SAFE_PEAK) == overflows
    for layer in unet.modules():
        layer.upcast_attention = True
    assert peak_value(unet) < FP16_SAFE_PEAK


def test_a_unet_that_is_held_in_fp16_is_still_watched_in_fp32(load):
    peaks = []
    for unet in (load("unet"), load("unet", "fp16")):
        unet.model.down_blocks[0].downsamplers[0].conv.weight *= 50_000
        peaks.append(peak_value(unet))
    assert {weight.dtype for weight in unet.parameters()} == {torch.float16}
    assert 65_504 < peaks[1] == pytest.approx(peaks[0], rel=0.01)


@pytest.mark.parametrize(("factor", "precision"), [(1, "fp16"), (30_000, "fp32")])
def test_an_sdxl_vae_in_a_file_goes_by_what_is_measured(made_once, tmp_path, factor, precision):
    model = made_once("sdxl", lambda folder: build_family("sdxl", folder))
    weights = safetensors.torch.load_file(model / "vae/diffusion_pytorch_model.safetensors")
    weights["decoder.up_blocks.0.upsamplers.0.conv.weight"] *= factor
    safetensors.torch.save_file(weights, tmp_path / "vae.safetensors")
    source = open_source(str(model), SourceOptions(vae=str(tmp_path / "vae.safetensors")))
    memory_plan = plan_export(source, tmp_path, "sd", ExportSettings(cuda.TARGET, "tensorrt", "fp16", defer_build=True))
    for graph in ("vae_encoder", "vae_decoder"):
        assert memory_plan.setup.precisions[graph] == precision
        assert load_in_safe_precision(graph, source, memory_plan.sizes.architecture, "fp16", print)[1] == precision


@pytest.mark.slow
def test_a_graph_that_overflows_is_exported_in_fp32(cuda_repository, tmp_path):
    model, repository = shutil.copytree(MODEL_FOLDER, tmp_path / "model"), tmp_path / "models"
    shutil.copytree(cuda_repository, repository)
    path = model / "text_encoder/model.safetensors"
    weights = safetensors.torch.load_file(path)
    name = next(name for name in weights if name.endswith("layers.0.mlp.fc2.bias"))
    weights[name] = torch.linspace(-1e5, 1e5, len(weights[name]))
    safetensors.torch.save_file(weights, path, {"format": "pt"})
    progress = ops("export", "--model", model, "--target", "cuda", "--defer-build", "--repository", repository).stderr
    assert "text_encoder: kept in fp32" in progress
    assert "The text_encoder needs fp32, so the plan changes" in progress
    manifest = read_manifest(repository, "sd")
    assert [record.precision for record in manifest.graphs.values()] == ["fp32", *["fp16"] * 4]
    assert manifest.weights["text_encoder"].precision == "fp32"
    assert manifest.memory.gpu_bytes > read_manifest(cuda_repository, "sd").memory.gpu_bytes
