"""Pipelines with no export and no server: a source's own PyTorch models, on the PyTorch engine."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sdtriton.client.encoding import encode_inputs
from sdtriton.export.models.describe import describe_pipeline
from sdtriton.export.settings import ExportSettings, ModelOverrides
from sdtriton.export.sources import open_source
from sdtriton.export.targets import cpu
from sdtriton.export.tracing.graphs import load_component
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.engines.torch_engine import TorchEngine
from sdtriton.pipeline.generation import generate
from sdtriton.pipeline.request.resized_inputs import resize_inputs
from sdtriton.pipeline.request.rows import check_row, make_job
from sdtriton.pipeline.spec.manifest import Manifest
from sdtriton.pipeline.text.prompts import PromptTokenizer


@dataclass
class InProcess:
    manifest: Manifest
    tokenizer: PromptTokenizer
    engines: dict
    components: dict

    def values(self, prompt="", **request):
        cells = {name: tensor[0, 0] for name, tensor in encode_inputs({"prompt": prompt, **request}).items()}
        return check_row(cells, self.manifest)

    def job(self, prompt="", **request):
        return make_job(self.values(prompt, **request), self.manifest, self.tokenizer)

    def draw(self, prompt="", **request):
        return self.draw_values(self.values(prompt, **request))

    def draw_values(self, values):
        images = resize_inputs(values, self.manifest)
        job = make_job(values, self.manifest, self.tokenizer, images)
        pixels = generate(job, self.manifest, self.engines, Device())
        if images.restoring:
            return np.asarray(images.restoring.apply(pixels, values["init_image"], job.params))
        return pixels


def load_in_process(model="demo", source_options=None, overrides=None, lora_rank=0):
    overrides = overrides or ModelOverrides()
    source = open_source(str(model), source_options, overrides.prediction_type)
    settings = ExportSettings(cpu.TARGET, "torch", "fp32", overrides=overrides, lora_rank=lora_rank)
    with tempfile.TemporaryDirectory() as folder:
        manifest = describe_pipeline(source, "sd", settings, Path(folder))
        tokenizer = PromptTokenizer(Path(folder, "sd_prepare"), manifest)
    architecture = manifest.architecture
    components = {name: load_component(name, source) for name in source.components}
    engines = {graph: TorchEngine(architecture.make_module(graph, components)) for graph in architecture.graphs}
    return InProcess(manifest, tokenizer, engines, components)
