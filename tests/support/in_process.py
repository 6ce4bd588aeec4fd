"""Pipelines with no export and no server: a source's own PyTorch models, on the PyTorch engine."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from sdtriton.client.encoding import encode_inputs
from sdtriton.export.models.describe import describe_pipeline
from sdtriton.export.settings import ExportSettings, ModelOverrides
from sdtriton.export.sources import open_source
from sdtriton.export.targets import cpu
from sdtriton.export.tracing.graphs import load_component
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.engines.torch_engine import TorchEngine
from sdtriton.pipeline.generation import generate
from sdtriton.pipeline.request.rows import check_row, make_job
from sdtriton.pipeline.spec.manifest import Manifest
from sdtriton.pipeline.text.prompts import PromptTokenizer


@dataclass
class InProcess:
    manifest: Manifest
    tokenizer: PromptTokenizer
    engines: dict

    def job(self, prompt="", **request):
        cells = {name: tensor[0, 0] for name, tensor in encode_inputs({"prompt": prompt, **request}).items()}
        return make_job(check_row(cells, self.manifest), self.manifest, self.tokenizer)

    def draw(self, prompt="", **request):
        return generate(self.job(prompt, **request), self.manifest, self.engines, Device())


def load_in_process(model="demo", source_options=None, overrides=None):
    overrides = overrides or ModelOverrides()
    source = open_source(str(model), source_options, overrides.prediction_type)
    settings = ExportSettings(cpu.TARGET, "torch", "fp32", overrides=overrides)
    with tempfile.TemporaryDirectory() as folder:
        manifest = describe_pipeline(source, "sd", settings, Path(folder))
        tokenizer = PromptTokenizer(Path(folder, "sd_prepare"), manifest)
    architecture = manifest.architecture
    components = {name: load_component(name, source) for name in source.components}
    engines = {graph: TorchEngine(architecture.make_module(graph, components)) for graph in architecture.graphs}
    return InProcess(manifest, tokenizer, engines)
