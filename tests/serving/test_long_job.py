import shutil
import time
from concurrent.futures import ThreadPoolExecutor

from sdtriton.client import Client
from support.commands import serving

# Holds the first pictures for 61 s, as a slow device would, but leaves the cores to other tests.
SLOW_UNET = """
    until = 0

    def execute(self, requests):
        import time

        if requests[0].inputs()[0].shape()[-1] == 3:
            self.until = self.until or time.monotonic() + 61
            time.sleep(max(0, self.until - time.monotonic()))
        return super().execute(requests)
"""


def test_a_job_past_60_seconds(demo_repository, tmp_path):
    def finish_time(url):
        with Client(url) as client:
            assert client.generate("", width=24, height=24, steps=2).image.size == (24, 24)
        return time.monotonic()

    repository = shutil.copytree(demo_repository, tmp_path / "models")
    with (repository / "sd_unet/1/model.py").open("a") as model:
        model.write(SLOW_UNET)
    with serving(repository) as server, ThreadPoolExecutor(2) as pool:
        start = time.monotonic()
        assert min(pool.map(finish_time, map(server.url, ["http", "grpc"]))) - start > 60
