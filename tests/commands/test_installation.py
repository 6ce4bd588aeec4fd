"""The package as users install it, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from PIL import Image

from sdtriton.export.demo.reading import see

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(tmp_path):
    """Runs a command beside `venv`, where a wheel is installed."""

    def run(*command):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    # A copy, since building writes into the tree.
    def ignored(folder, names):
        # The root's `models` is a repository, while `pipeline/models` is source.
        at_root = ("build", "models") if Path(folder) == ROOT else ()
        return shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", *at_root)(folder, names)

    shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "source")
    shutil.rmtree(tmp_path / "source")
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    [wheel] = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--no-deps", "--no-index", wheel)
    # Borrows the dependencies. A folder added this way does not bring its editable installs.
    next(tmp_path.glob("venv/lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(tmp_path) in run("venv/bin/python", "-c", "import sdtriton.runtime as r; print(r.__file__)")
    return run


def test_a_wheel_holds_every_file(run, tmp_path):
    assert "ops\n    - export" in run("venv/bin/ops", "deploy", "compose", "--model", "demo", "--dry-run")

    installed = next(tmp_path.glob("venv/lib/*/site-packages/sdtriton"))
    for folder in ("client", "export", "gateway", "hardware", "model_repository", "ops", "pipeline", "runtime"):
        files = [path.relative_to(ROOT) for path in (ROOT / folder).rglob("*") if "__pycache__" not in path.parts]
        assert files and not [file for file in files if not (installed / file).exists()]


@pytest.mark.slow
def test_ops_demo_works_from_a_built_wheel(run, tmp_path):
    (tmp_path / "demo.png").write_text("mine")
    assert run("venv/bin/ops", "demo") == "Saved demo-2.png\n"
    assert (tmp_path / "demo.png").read_text() == "mine"
    assert see(Image.open(tmp_path / "demo-2.png").crop((12, 12, 140, 140))) == ("red", "circle", "blue")


def test_an_unsuitable_python_is_named(tmp_path):
    newer = tmp_path / "python"
    newer.write_text(f'#!/bin/sh\nexec {sys.executable} -c "import sys; sys.version_info = (3, 13); $2"\n')
    os.chmod(newer, 0o755)
    command = ["sh", ROOT / "scripts/make-venv.sh", tmp_path / "venv", newer]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "needs Python 3.11 or 3.12" in result.stderr and "is version 3.13" in result.stderr
