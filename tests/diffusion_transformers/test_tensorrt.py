"""Each diffusion transformer's graphs in TensorRT-RTX. `make bench-transformers` builds the true widths."""

import shutil

import pytest
import safetensors.torch

from sdtriton.export.build import build_pipeline
from sdtriton.model_repository.manifest_file import read_manifest
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.engines.opening import open_engines
from sdtriton.pipeline.generation import generate
from sdtriton.pipeline.loras.files import LoraFolder
from sdtriton.pipeline.loras.inputs import PipelineLoras
from support.builds import pretend_a_gpu_machine
from support.commands import ops
from support.in_process import load_in_process
from support.pictures import psnr
from support.tiny_transformers import TransformerOracle, requests_for, tiny_transformer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*no-ops in TensorRT-RTX")]
CUDA = ("--target", "cuda", "--defer-build")


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("z-image", "bf16"),
        ("sd3", "fp16"),
        ("sd3-without-t5", "fp16"),
        ("klein", "bf16"),
        ("flux-dev", "bf16"),
    ],
)
def test_it_builds_and_its_graphs_draw_diffusers_pictures(name, precision, made_once, tmp_path, monkeypatch):
    model = tiny_transformer(name, made_once)
    ops("export", "--model", model, *CUDA, "--lora-rank", 8, "--repository", tmp_path)
    pretend_a_gpu_machine(monkeypatch)
    manifest = build_pipeline(tmp_path, "sd", print)
    assert set(manifest.plans) == {"transformer", "transformer_cached", "vae_encoder", "vae_decoder"}
    assert manifest.graphs["transformer"].precision == precision

    engines, pipeline = open_engines(manifest, tmp_path, Device()), load_in_process(model, lora_rank=8)
    oracle, loras = TransformerOracle(name, model), PipelineLoras(manifest, LoraFolder(tmp_path, "sd"), Device())
    for request in requests_for(name):
        picture = generate(pipeline.job(**request), manifest, engines, Device(), loras)
        assert psnr(picture, oracle.draw(**request)) > 35


def test_sd3_is_kept_in_bf16_where_fp16_would_overflow(made_once, tmp_path):
    model = shutil.copytree(tiny_transformer("sd3", made_once), tmp_path / "model")
    file = model / "transformer/diffusion_pytorch_model.safetensors"
    tensors = safetensors.torch.load_file(file)
    tensors["transformer_blocks.1.ff.net.0.proj.weight"] *= 10**5
    safetensors.torch.save_file({key: tensor.clone() for key, tensor in tensors.items()}, file)
    progress = ops("export", "--model", model, *CUDA, "--repository", tmp_path / "models").stderr
    graphs = read_manifest(tmp_path / "models", "sd").graphs
    assert "kept in bf16" in progress
    assert graphs["transformer"].precision == graphs["transformer_cached"].precision == "bf16"
    assert graphs["transformer"].engine == "tensorrt"
