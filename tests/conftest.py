import gc
import logging
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from sdtriton.client import Client
from sdtriton.export.demo import MODEL_FOLDER
from support import engines
from support.commands import ops, serving
from support.in_process import load_in_process
from support.load import MAX_WAIT, wait_until
from support.oracle import Oracle
from support.tiny import build_tiny_model

# `make test-gpu` runs the first, without this file; `make soak` and `make test-models` run the others.
collect_ignore = ["gpu", "soak", "models"]
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")
# The workers share the cores, and thread pools would spin against each other.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# As export does, since many tests trace a graph.
gc.set_threshold(100_000)
# These tests are of a machine with no GPU, even on one that has some.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.pop("SDTRITON_API_KEY", None)
# A shell starts a background job with Ctrl-C ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a server run on one worker, in turn, since they read its statistics."""
    for item in items:
        if "server" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("server"))
        elif {"paced", "roomy"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group("paced"))


@pytest.fixture(autouse=True)
def logging_enabled():
    """Export turns warnings off for its whole process, and some tests and fixtures run it in this one."""
    logging.disable(logging.NOTSET)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, worker_id):
    """Makes a folder that all of a run's workers share."""
    root = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent

    def get(name, make):
        with FileLock(root / f"{name}.lock"):
            if not (root / name).exists():
                make(root / name)
        return root / name

    return get


@pytest.fixture(scope="session")
def test_data():
    if not os.environ.get("SDTRITON_TEST_DATA"):
        pytest.skip("SDTRITON_TEST_DATA is not set; it names the folder of public pictures and prompts")
    return Path(os.environ["SDTRITON_TEST_DATA"])


@pytest.fixture(scope="session")
def tiny_model(made_once):
    return made_once("tiny-model", build_tiny_model)


@pytest.fixture(scope="session")
def demo():
    """The demo model, with no export and no server."""
    return load_in_process()


@pytest.fixture(scope="session")
def demo_repository(made_once):
    """Holds the demo model as `sd`. Tests that change it take a copy."""
    return made_once("demo", lambda folder: ops("export", "--model", "demo", "--target", "cpu", "--repository", folder))


@pytest.fixture(scope="session")
def cuda_repository(made_once):
    """The demo model as `sd`, in fp16 for TensorRT, with no engines built."""
    flags = ("--model", "demo", "--target", "cuda", "--defer-build")
    return made_once("cuda", lambda folder: ops("export", *flags, "--repository", folder))


@pytest.fixture(scope="session")
def server(request, tiny_model, tmp_path_factory):
    """Real Triton, with the demo model as `sd` and a random one as `tiny`, from a repository that was moved."""
    folder = tmp_path_factory.mktemp("served")
    ops("export", "--model", tiny_model, "--target", "cpu", "--name", "tiny", "--repository", folder / "first")
    # Asked for only now, so that another worker exports it meanwhile.
    shutil.copytree(request.getfixturevalue("demo_repository"), folder / "first", dirs_exist_ok=True)
    with serving(
        (folder / "first").rename(folder / "my models; $(é)"), env=engines.wrapped_by(engines.logged)
    ) as running:
        yield running


@pytest.fixture(scope="session")
def paced_server(demo_repository):
    with serving(demo_repository, "--max-wait", MAX_WAIT, env=engines.wrapped_by(engines.paced)) as running:
        yield running


@pytest.fixture
def paced(paced_server):
    """An idle server whose device is slow, steady and serial."""
    yield paced_server
    wait_until_idle(paced_server)


@pytest.fixture(scope="session")
def roomy_server(demo_repository):
    with serving(demo_repository, "--max-wait", 10**6, env=engines.wrapped_by(engines.paced)) as running:
        yield running


@pytest.fixture
def roomy(roomy_server):
    """As `paced`, but it refuses nothing, however slow a long stall has taught it that it is."""
    yield roomy_server
    wait_until_idle(roomy_server)


def wait_until_idle(server):
    with Client(server.url("grpc")) as client:
        wait_until(lambda: not client.load()["queued"])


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
