import shutil

import pytest

from support.commands import ops
from support.loras import PeftOracle, write_loras


@pytest.fixture(scope="session")
def files(made_once):
    return made_once("demo-loras", write_loras)


@pytest.fixture(scope="session")
def peft_oracle(files):
    return PeftOracle(files)


@pytest.fixture(scope="session")
def exported(made_once):
    """Returns the demo model with `--lora-rank 16`, exported over a repository whose VAE it can reuse."""

    def get(name, over, *flags):
        def export(folder):
            shutil.copytree(over, folder)
            ops("export", "--model", "demo", "--lora-rank", 16, "--repository", folder, *flags)

        return made_once(f"loras-{name}", export)

    return get


@pytest.fixture(scope="session")
def lora_repository(exported, demo_repository):
    """Tests that change it take a copy."""
    return exported("cpu", demo_repository, "--target", "cpu")
