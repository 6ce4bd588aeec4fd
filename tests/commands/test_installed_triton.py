import os
import subprocess
import sys

import pytest
import tensorrt_rtx_bindings
import tensorrt_rtx_libs

from sdtriton.client import Client
from sdtriton.export.demo.reading import see
from sdtriton.pipeline.engines import tensorrt_library
from sdtriton.supervisor.installation import Triton, find_triton
from support.commands import serving


@pytest.fixture
def installation(tmp_path, monkeypatch):
    """The real binary and Python backend, laid out as NVIDIA's image has them, and on the PATH."""
    embedded = find_triton()
    if not embedded.embedded:
        pytest.skip("A Triton is installed already, and the other tests run on it")
    embedded.backend_directory(tmp_path)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/tritonserver").symlink_to(embedded.binary)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    return tmp_path


def test_it_is_used(installation, demo_repository):
    with serving(demo_repository, stderr=subprocess.PIPE) as server, Client(server.url("http")) as client:
        assert any(f"Starting the Triton in {installation}" in line for line in server.process.stderr)
        assert str(installation / "bin/tritonserver") in [process.cmdline()[0] for process in server.descendants()]
        assert see(client.generate("a red circle on a blue background", seed=1).image) == ("red", "circle", "blue")


def test_one_for_another_python_is_passed_over_openly(installation):
    stub = installation / "backends/python/triton_python_backend_stub"
    other = stub.resolve().parents[1] / "3.10" / stub.name
    stub.unlink()
    stub.symlink_to(other)
    triton = find_triton()
    assert triton.embedded and "runs Python 3.10" in triton.note


def test_its_backends_are_listed(installation):
    (installation / "backends/tensorrt").mkdir()
    (installation / "backends/tensorrt/libtriton_tensorrt.so").touch()
    assert Triton(installation, embedded=False).backends == ["python", "tensorrt"]


def test_a_tensorrt_librarys_version_is_read_from_the_library():
    library = f"{tensorrt_rtx_libs.__path__[0]}/libtensorrt_rtx.so.1"
    printed = subprocess.check_output([sys.executable, "-I", tensorrt_library.__file__, library], text=True)
    assert printed.strip() == tensorrt_rtx_bindings.__version__
