"""LoRAs with random factors, which cost what trained ones cost, and a pipeline that takes them."""

import math
from collections.abc import Collection
from pathlib import Path

import numpy as np

from sdtriton.model_repository.manifest_file import read_manifest
from sdtriton.pipeline.loras.files import Factors

from .. import sd15
from ..speed.serving import export

# The inputs that hold the layers which kohya trains by default, and those of a LoCon.
USUAL_INPUTS = ("text_lora", "attention_lora")
LOCON_INPUTS = (*USUAL_INPUTS, "resnet_lora")


def export_with_loras(folder: Path) -> Path:
    """Returns a repository that has SD 1.5's architecture as `sd`, for LoRAs of rank 32."""
    return export(sd15.ensure(folder), folder / "lora-models", "sd", "--lora-rank", "32")


def random_factors(repository: Path, name: str, inputs: Collection[str], seed: int = 0) -> dict[str, Factors]:
    """Returns a LoRA of the pipeline's full rank, in fp16, on every layer of these inputs."""
    layout, random = read_manifest(repository, name).architecture.loras, np.random.default_rng(seed)
    assert layout

    def factor(*shape: int) -> np.ndarray:
        return (0.02 * random.standard_normal(shape, np.float32)).astype(np.float16)

    return {
        layer_name: Factors(factor(layout.max_rank, math.prod(shape[1:])), factor(shape[0], layout.max_rank), 1.0)
        for input_name in inputs
        for layer_name, shape in layout.inputs[input_name].items()
    }
