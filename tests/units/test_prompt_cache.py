import asyncio

import numpy as np

from sdtriton.pipeline.text.prompt_cache import PromptCache


def test_it_encodes_only_what_is_new_and_forgets_the_oldest():
    cache, encoded = PromptCache(most_bytes=3 * 16), []

    async def double(chunks):
        encoded.append(chunks[:, 0].tolist())
        return 2 * chunks

    for numbers in ([1, 2, 1], [3, 1], [4], [1, 3], [2], [5, 6, 7, 8, 9]):
        chunks = np.array([[number, 0] for number in numbers])
        assert np.array_equal(asyncio.run(cache.encode(chunks, double)), 2 * chunks)
    assert encoded == [[1, 2], [3], [4], [2], [5, 6, 7, 8, 9]]
