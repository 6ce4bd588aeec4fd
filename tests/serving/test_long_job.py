import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sdtriton.client import Client
from support import engines
from support.commands import serving


@pytest.mark.slow
def test_a_job_past_60_seconds(demo_repository):
    def finish_time(url):
        with Client(url) as client:
            assert client.generate("", width=24, height=24, steps=2).image.size == (24, 24)
        return time.monotonic()

    slow = engines.wrapped_by(engines.slow_at_first)
    with serving(demo_repository, "--max-wait", 600, env=slow) as server, ThreadPoolExecutor(2) as pool:
        start = time.monotonic()
        assert min(pool.map(finish_time, map(server.url, ["http", "grpc"]))) - start > 60
