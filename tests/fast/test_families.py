"""Every family and adapter against diffusers, on the PyTorch engine. `make test-models` serves them."""

import pytest
import torch

from sdtriton.ops.export import export
from sdtriton.ops.options.model import gather_flags
from sdtriton.pipeline.engines import OUTPUT_AND_FEATURES
from sdtriton.pipeline.engines.opening import run_arrays
from sdtriton.pipeline.spec.graph_inputs import sample_inputs
from sdtriton.pipeline.spec.profiles import Shape
from support.cases import CASES, Prepared
from support.in_process import load_in_process
from support.pictures import TOLERANCE, difference


@pytest.mark.parametrize("name", CASES)
def test_each_task_matches_diffusers(name, made_once):
    prepared = Prepared(name, made_once)
    flags = gather_flags(export.make_context("export", list(map(str, prepared.flags))).params)
    pipeline = load_in_process(flags["model"], flags["source_options"], flags["overrides"])
    assert pipeline.manifest.family == prepared.case.title
    for request in prepared.requests():
        assert difference(pipeline.draw(prepared.prompt, **request), prepared.draw(**request)) <= TOLERANCE, request

    # Given a whole call's own features, the cached denoiser must give what that call gave.
    architecture = pipeline.manifest.architecture
    for full in architecture.cached_variant_of.keys() & architecture.denoisers:
        inputs = sample_inputs(full, Shape(2, 7, 9, 1), architecture)
        outputs = run_arrays(pipeline.engines[full], inputs, OUTPUT_AND_FEATURES)
        cached = pipeline.engines[architecture.cached_variant_of[full]]
        again = run_arrays(cached, {**inputs, "features": outputs["features"]})
        torch.testing.assert_close(again["output"], outputs["output"])
