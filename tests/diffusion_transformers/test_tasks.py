"""Each diffusion transformer against diffusers, on the PyTorch engine, with no server."""

import pytest

from support.in_process import load_in_process
from support.pictures import TOLERANCE, difference
from support.tiny_transformers import MODELS, TransformerOracle, requests_for, tiny_transformer


@pytest.mark.parametrize("name", MODELS)
def test_each_task_matches_diffusers(name, made_once):
    folder = tiny_transformer(name, made_once)
    pipeline, oracle = load_in_process(folder), TransformerOracle(name, folder)
    assert pipeline.manifest.family == MODELS[name].title
    for request in requests_for(name):
        assert difference(pipeline.draw(**request), oracle.draw(**request)) <= TOLERANCE, request
    # Or a fault in the text's path could hide within the tolerance.
    first = requests_for(name)[0]
    assert difference(pipeline.draw(**first), pipeline.draw(**first | {"prompt": "a blue square"})) > TOLERANCE
