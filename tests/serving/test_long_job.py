import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sdtriton.client import Client
from support.commands import serving
from support.load import altered_copy

# Holds the first pictures for 61 s, as a slow device would, but leaves the cores to other tests.
SLOW_UNET = """
    until = 0

    def initialize(self, args):
        import time

        super().initialize(args)
        run = self._engine.run

        def slowly(inputs, wanted):
            if inputs["sample"].shape[-1] == 3:
                self.until = self.until or time.monotonic() + 61
                time.sleep(max(0, self.until - time.monotonic()))
            return run(inputs, wanted)

        self._engine.run = slowly
"""


@pytest.mark.slow
def test_a_job_past_60_seconds(demo_repository, tmp_path):
    def finish_time(url):
        with Client(url) as client:
            assert client.generate("", width=24, height=24, steps=2).image.size == (24, 24)
        return time.monotonic()

    repository = altered_copy(demo_repository, tmp_path, unet=SLOW_UNET)
    with serving(repository, "--max-wait", 600) as server, ThreadPoolExecutor(2) as pool:
        start = time.monotonic()
        assert min(pool.map(finish_time, map(server.url, ["http", "grpc"]))) - start > 60
