"""The real Docker Compose reads the files, and the commands that they hold are run here, outside any container."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sdtriton.client import Client, SdtritonError
from sdtriton.deployment.compose.docker import find_compose
from sdtriton.deployment.compose.image import write_context
from sdtriton.export.demo.reading import see
from support.commands import FREE_PORTS, error_of, ops, running
from support.load import open_url
from support.programs import stop_without

ROOT = Path(__file__).parents[2]
# The last of a flag holds, and outside a container the server must keep to loopback.
ON_LOOPBACK = ("--host", "127.0.0.1", "--triton-host", "127.0.0.1", *FREE_PORTS)


@pytest.fixture(scope="module")
def read():
    try:
        compose = find_compose()
    except SdtritonError:
        stop_without("docker-compose")

    def config(*flags, text=None, **variables):
        command = [*compose, *(["--file", "-"] if text else []), *flags, "config", "--format", "json"]
        result = subprocess.run(
            command, input=text, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
        )
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)["services"]

    return config


def arguments(command):
    assert command[0] == "ops"
    return command[1:]


@pytest.mark.parametrize(("flags", "suffix"), [((), ""), (("--profile", "gpu"), ""), (("--profile", "cpu"), "-cpu")])
def test_each_profile(read, flags, suffix):
    services = read(*flags)
    assert set(services) == {f"export{suffix}", f"triton{suffix}"}
    export, triton = services[f"export{suffix}"], services[f"triton{suffix}"]
    assert export["image"] == triton["image"] and export["volumes"] == triton["volumes"]
    assert triton["depends_on"][f"export{suffix}"]["condition"] == "service_completed_successfully"
    assert {port["host_ip"] for port in triton["ports"]} == {"127.0.0.1"}
    assert int(triton["shm_size"]) >= 2**30 and triton["restart"] == "on-failure:3"
    for service in services.values():
        assert service["user"] == "1000:1000"
        assert ("nvidia" in json.dumps(service.get("deploy"))) == (not suffix)


def test_the_monitoring_profile(read, demo_repository, tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    flags = ("--repository", demo_repository, "--monitoring", "--dry-run")
    fitted = read(text=ops("deploy", "compose", *flags, env=environment).stdout)
    write_context(tmp_path / "sdtriton/image")
    for services in (read("--profile", "gpu", "--profile", "monitoring"), fitted):
        assert services["triton"]["networks"]["default"]["aliases"] == ["sdtriton"]
        for service in (services["prometheus"], services["grafana"]):
            assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
            binds = [Path(volume["source"]) for volume in service["volumes"] if volume["type"] == "bind"]
            assert binds and all(path.exists() for path in binds)


def test_the_volumes_lie_where_the_image_writes(read):
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert re.search(r"^FROM \S+/tritonserver:\d\d\.\d\d-py3$", dockerfile, re.MULTILINE)
    volumes = {volume["source"]: volume["target"] for volume in read()["export"]["volumes"]}
    assert volumes["models"] == re.search(r"^WORKDIR (.+)", dockerfile, re.MULTILINE)[1] + "/models"
    assert f"HF_HOME={volumes['cache']}/" in dockerfile


@pytest.mark.slow
def test_the_cpu_profiles_commands_serve_an_image(read, demo_repository, tmp_path):
    services = read("--profile", "cpu", SDTRITON_EXPORT_FLAGS="--model demo --max-size 96x96")
    shutil.copytree(demo_repository, tmp_path / "models")
    ops(*arguments(services["export-cpu"]["command"]), cwd=tmp_path)
    triton = services["triton-cpu"]
    with running(*arguments(triton["command"]), *ON_LOOPBACK, cwd=tmp_path) as server:
        health_check = (*arguments(triton["healthcheck"]["test"][1:]), "--url", server.url("http"))
        assert "96x96" in ops(*health_check).stdout
        assert b"<title>sdtriton" in open_url(server.gateway).read()
        with Client(server.url("grpc")) as client:
            assert see(client.generate("a red square on a blue background", seed=1).image) == ("red", "square", "blue")
    ops(*health_check, status=1)


def test_the_gpu_profiles_commands_get_as_far_as_the_gpu(read, cuda_repository, tmp_path):
    services = read()
    shutil.copytree(cuda_repository, tmp_path / "models")
    assert "needs a GPU" in error_of(*arguments(services["export"]["command"]), cwd=tmp_path)
    assert "needs a GPU" in error_of(*arguments(services["triton"]["command"]), *ON_LOOPBACK, cwd=tmp_path)


def test_a_container_that_cannot_start_fails_with_the_reason(read, tmp_path):
    triton = read("--profile", "cpu")["triton-cpu"]
    command = [*triton["entrypoint"][1:], *triton["command"], *ON_LOOPBACK]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "models does not exist" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("fixture", ["demo_repository", "cuda_repository"])
def test_a_dry_run_for_a_repository(read, request, fixture, tmp_path):
    repository = shutil.copytree(request.getfixturevalue(fixture), tmp_path / "my: ${HOME} #models")
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    text = ops(
        "deploy", "compose", "--repository", repository, "--grpc-port", 9001, "--dry-run", env=environment
    ).stdout
    export, triton = read(text=text).values()
    assert export["command"] == ["ops", "build"]
    # Compose prints a file that it could read again, so a literal `$` stays doubled.
    assert triton["volumes"][0]["source"] == str(repository).replace("$", "$$") and triton["volumes"][0]["read_only"]
    state = triton["volumes"][-1]
    assert state["target"] == triton["volumes"][0]["target"] + "/.sdtriton/state" and not state.get("read_only")
    assert ("127.0.0.1", "9001", 8001) in [(p["host_ip"], p["published"], p["target"]) for p in triton["ports"]]
    assert ("deploy" in triton) == (fixture == "cuda_repository") and not triton["user"].startswith("0")
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch])
def test_a_dry_run_for_a_model_folder_or_file(read, tmp_path, make):
    make(tmp_path / "my model")
    text = ops("deploy", "compose", "--model", "my model", "--target", "cuda", "--dry-run", cwd=tmp_path).stdout
    export = read(text=text)["export"]
    assert export["command"] == ["ops", "export", "--target=cuda", "--model=/source/my model"]
    assert export["volumes"][-1]["source"] == str(tmp_path / "my model")
    assert not (tmp_path / "models").exists()


def test_what_a_deployment_asks_of_docker(tmp_path):
    docker = tmp_path / "docker"
    docker.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\ncase "$*" in *" $FAIL "*) exit 1; esac\n')
    docker.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "XDG_CACHE_HOME": str(tmp_path)}

    def steps():
        return re.findall(r"\.yml (\w+)", (tmp_path / "calls").read_text())

    command = ("deploy", "compose", "--model", "demo")
    assert "export` failed" in error_of(*command, cwd=tmp_path, env=environment | {"FAIL": "run"})
    assert steps() == ["build", "run"]
    assert "Ready at" in ops(*command, cwd=tmp_path, env=environment).stdout
    assert steps()[2:] == ["build", "run", "up"]
    assert "triton` failed" in error_of(*command, cwd=tmp_path, env=environment | {"FAIL": "up"})
    assert steps()[5:] == ["build", "run", "up", "logs"]
    assert (tmp_path / "models").stat().st_uid == (tmp_path / "models/.sdtriton/state").stat().st_uid != 0
    assert "no GPU was found" in error_of(*command, "--target", "cuda", cwd=tmp_path, env=environment)
    # The image installs the package from this.
    context = tmp_path / "sdtriton/image"
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", context], check=True, capture_output=True
    )
    assert all(
        (context / path).is_file()
        for path in re.findall(r"/tmp/sdtriton/(\S+\w)", (context / "Dockerfile").read_text())
    )


def test_without_compose_or_a_repository(tmp_path):
    assert "does not exist" in error_of("deploy", "compose", cwd=tmp_path)
    bare = os.environ | {"PATH": str(tmp_path)}
    assert "Compose 2 or later is not installed" in error_of(
        "deploy", "compose", "--model", "demo", cwd=tmp_path, env=bare
    )
