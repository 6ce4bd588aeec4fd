import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from sdtriton.client import Client
from sdtriton.export.demo import MODEL_FOLDER
from support.commands import ops, serving
from support.oracle import Oracle
from support.tiny import build_tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def test_data():
    if not os.environ.get("SDTRITON_TEST_DATA"):
        pytest.skip("SDTRITON_TEST_DATA is not set; it names the folder of public pictures and prompts")
    return Path(os.environ["SDTRITON_TEST_DATA"])


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "tiny-model"
    build_tiny_model(folder)
    return folder


@pytest.fixture(scope="session")
def demo_repository(tmp_path_factory):
    """Holds the demo model as `sd`. Tests that change it take a copy."""
    repository = tmp_path_factory.mktemp("demo") / "models"
    ops("export", "--model", "demo", "--target", "cpu", "--repository", repository)
    return repository


@pytest.fixture(scope="session")
def server(demo_repository, tiny_model, tmp_path_factory):
    """Real Triton, with the demo model as `sd` and a random one as `tiny`, from a repository that was moved."""
    folder = tmp_path_factory.mktemp("served")
    shutil.copytree(demo_repository, folder / "first")
    ops("export", "--model", tiny_model, "--name", "tiny", "--repository", folder / "first")
    with serving((folder / "first").rename(folder / "my models; $(é)")) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with Client(server.url("grpc")) as connected:
        yield connected


@pytest.fixture(scope="session")
def tiny_client(server):
    with Client(server.url("http"), "tiny") as connected:
        yield connected


@pytest.fixture(scope="session")
def oracle():
    return Oracle(MODEL_FOLDER)


@pytest.fixture(scope="session")
def tiny_oracle(tiny_model):
    return Oracle(tiny_model)
