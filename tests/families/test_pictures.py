"""Every family's arithmetic against diffusers, with its graphs still in PyTorch. `make test-models` serves them."""

import numpy as np
import pytest
import torch

from sdtriton.client.encoding import encode_inputs
from sdtriton.export.describe import describe_pipeline
from sdtriton.export.graphs import GRAPH_CLASSES
from sdtriton.export.settings import Settings
from sdtriton.export.sources import open_source
from sdtriton.export.targets import cpu
from sdtriton.ops.export import export
from sdtriton.ops.model_flags import gather_flags
from sdtriton.pipeline.images.pictures import from_vae_output
from sdtriton.pipeline.request.rows import check_row, make_job
from sdtriton.pipeline.sampling.sampler import Sampler
from sdtriton.pipeline.sampling.tasks import family_of
from sdtriton.pipeline.text.prompts import PromptTokenizer, take_text
from support.cases import CASES, Prepared
from support.pictures import TOLERANCE, difference


@pytest.mark.parametrize("name", CASES)
def test_each_task_matches_diffusers(name, made_once, tmp_path):
    prepared = Prepared(name, made_once)
    flags = gather_flags(export.make_context("export", list(map(str, prepared.flags))).params)
    source = open_source(flags["model"], flags["extras"])
    settings = Settings(cpu.TARGET, "onnxruntime", "fp32", overrides=flags["overrides"])
    manifest = describe_pipeline(source, "sd", settings, tmp_path)
    architecture, family = manifest.architecture, family_of(manifest)
    assert manifest.family == prepared.case.title
    tokenizer = PromptTokenizer(tmp_path / "sd_prepare", architecture)
    graphs = {name: GRAPH_CLASSES[name](source, architecture) for name in architecture.graphs if name in GRAPH_CLASSES}

    def run(graph, *inputs):
        return graphs[graph](*map(torch.from_numpy, inputs)).numpy()

    for request in prepared.requests():
        cells = {name: tensor[0, 0] for name, tensor in encode_inputs({"prompt": prepared.prompt, **request}).items()}
        job = make_job(check_row(cells, manifest), manifest, tokenizer)
        take_text(job, run("text_encoder", np.concatenate(job.arrays["token_ids"])), architecture)
        for array in family.photos_encoded(job.plan):
            job.arrays[array] = run("vae_encoder", family.vae_input(array, job))
        sampler = Sampler(job, manifest)
        while sampler.steps_left:
            sampler.advance({"output": run(sampler.next_call.graph, *sampler.unet_inputs().values())})
        picture = from_vae_output(run("vae_decoder", sampler.vae_input()), job.plan.size)
        if "mask" in job.arrays:
            picture = np.where(job.arrays["mask"][..., None], picture, job.arrays["photo"])
        assert difference(picture, prepared.draw(**request)) <= TOLERANCE, request
