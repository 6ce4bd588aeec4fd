from types import SimpleNamespace

import torch

from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.models.architecture import Architecture
from sdtriton.pipeline.text.prompt_cache import CachedTextEncoder


def encode_each(requests, **options):
    """Returns the chunks of each call that reached the encoder."""
    encoded = []

    def double(inputs):
        encoded.append(inputs["token_ids"][:, 0].tolist())
        return {"output": 2 * inputs["token_ids"]}

    cache = CachedTextEncoder(SimpleNamespace(run=double), Device(), **options)
    for numbers in requests:
        chunks = torch.tensor([[number, 0] for number in numbers])
        assert torch.equal(cache.run({"token_ids": chunks})["output"], 2 * chunks)
    return encoded


def test_it_encodes_only_what_is_new_and_forgets_the_oldest():
    requests = [[1, 2, 1], [3, 1], [4], [1, 3], [2], [5, 6, 7, 8, 9]]
    assert encode_each(requests, max_bytes=3 * 16) == [[1, 2], [3], [4], [2], [5, 6, 7, 8, 9]]


def test_no_call_has_more_rows_than_the_encoder_takes():
    most = Architecture.text_batch_size
    assert list(map(len, encode_each([range(2 * most + 1)]))) == [most, most, 1]
