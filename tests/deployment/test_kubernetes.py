"""The chart, before a real API server; and its pods' commands, run here with no container."""

import base64
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sdtriton.deployment.kubernetes.release import CHART
from sdtriton.model_repository.repository import open_repository
from sdtriton.ops.cli import ops as group
from sdtriton.pipeline.loras.files import Factors, LoraFolder
from support.chart import DEPLOY, NO_CLUSTER, here, objects_of, pod_of, render, write_program
from support.commands import OPS, error_of, ops
from support.load import wait_until
from support.programs import need, run

pytestmark = pytest.mark.xdist_group("kubernetes")
EVERYTHING = {
    "imagePullSecrets": [{"name": "mine"}],
    "export": {"flags": ["--max-batch", 8], "hfToken": "token"},
    "models": {"storageClass": "shared"},
    "triton": {
        "gpus": 2,
        "maxWait": 2.5,
        "spareDevice": False,
        "runtimeClassName": "nvidia",
        "nodeSelector": {"a": "b"},
    },
    "gateway": {"serviceType": "LoadBalancer", "nodeSelector": {"a": "c"}, "tolerations": [{"operator": "Exists"}]},
    "autoscaling": {"kind": "hpa"},
    "store": {"existingSecret": "store", "sizeGb": 0.5},
    "env": {"OTEL_SERVICE_NAME": "pictures", "OTEL_TRACES_SAMPLER_ARG": 0.1},
}


def test_helm_lint():
    need("helm")
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART)


def test_the_api_server_accepts_the_objects_under_strict_validation(cluster, cuda_repository, tmp_path):
    run("kubectl", "create", "namespace", "strict", env=cluster)
    run("kubectl", "label", "namespace", "strict", "pod-security.kubernetes.io/warn=restricted", env=cluster)
    (tmp_path / "all.json").write_text(json.dumps(EVERYTHING))
    apply = ["kubectl", "apply", "--validate=strict", "--warnings-as-errors", "--dry-run=server", "--filename=-"]
    for flags in (
        ("--repository", cuda_repository),
        ("--model", "demo", "--target", "cpu", "--set", "apiKey.existingSecret=mine,models.existingClaim=mine"),
        ("--model", "me/mine", "--values", tmp_path / "all.json"),
    ):
        text = render("--namespace", "strict", *flags)
        assert run(*apply, input=text, env=cluster).count("created") == len(objects_of(text)) >= 8
    misspelt = text.replace("startupProbe", "startUpProbe")
    assert "unknown field" in subprocess.run(apply, input=misspelt, env=cluster, capture_output=True, text=True).stderr


def test_the_gateways_share_one_store_with_or_without_a_database():
    objects = objects_of(render("--model", "demo"))
    pod, labels = (
        pod_of(objects["Deployment", "gateway"]),
        objects["Deployment", "gateway"]["spec"]["template"]["metadata"]["labels"],
    )
    [together] = pod["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert together == {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": labels}}
    [container] = pod["containers"]
    [state] = [each["value"] for each in container["env"] if each["name"] == "SDTRITON_STATE"]
    assert state.startswith(container["volumeMounts"][0]["mountPath"] + "/")
    assert ("PersistentVolumeClaim", "store") in objects and ("PodDisruptionBudget", "gateway") not in objects

    objects = objects_of(render("--model", "demo", "--set", "store.existingSecret=mine"))
    pod = pod_of(objects["Deployment", "gateway"])
    from_secrets = {each["name"]: each["valueFrom"]["secretKeyRef"]["name"] for each in pod["containers"][0]["env"]}
    assert from_secrets == {"SDTRITON_API_KEY": "sdtriton-key", "SDTRITON_DATABASE": "mine", "SDTRITON_STORAGE": "mine"}
    assert not pod.keys() & {"affinity", "volumes"}
    assert ("PersistentVolumeClaim", "store") not in objects and ("PodDisruptionBudget", "gateway") in objects


def test_an_upgrade_keeps_the_key_and_earlier_choices(cluster):
    def read(*words):
        return json.loads(run("kubectl", "get", "--namespace=sdtriton", "--output=json", *words, env=cluster))

    def key():
        return base64.b64decode(read("secret", "sdtriton-key")["data"]["api-key"]).decode()

    command = (*DEPLOY, "--model", "demo", "--no-wait")
    assert "port-forward" in ops(*command, "--image", "mine:1", env=cluster).stdout
    first = key()
    ops(*command, "--replicas", 3, env=cluster)
    triton = read("deployment", "sdtriton-triton")
    assert key() == first and len(first) == 40
    assert (triton["spec"]["replicas"], pod_of(triton)["containers"][0]["image"]) == (3, "mine:1")
    ops(*command, env=cluster | {"SDTRITON_API_KEY": 'a,b="c"'})
    assert key() == 'a,b="c"' and [job["metadata"]["name"] for job in read("jobs")["items"]] == ["sdtriton-export-3"]


def test_a_repository_is_uploaded_and_a_pod_finds_it(cluster, demo_repository, tmp_path):
    """This test plays the node: it runs the pods' commands, and tells the API server how they go."""
    kubectl = (shutil.which("kubectl"), "--namespace=upload")

    def read(*words):
        answer = subprocess.run([*kubectl, "get", "--output=json", *words], env=cluster, capture_output=True)
        return json.loads(answer.stdout or "null")

    forwarding = f'[ "$2" = exec ] || exec {kubectl[0]} "$@"\nshift 5\nexec "$1" "$2" "$3" "$4" "{tmp_path}${{5#/srv}}"'
    write_program(tmp_path / "bin/kubectl", forwarding)
    repository = shutil.copytree(demo_repository, tmp_path / "local")
    LoraFolder(repository, "sd").write(
        "style", {"unet.conv_in": Factors(np.ones((1, 4)), np.ones((4, 1)), 1.0)}, "ones"
    )
    command = [OPS, *DEPLOY, "--namespace", "upload", "--repository", repository, "--no-wait"]
    with subprocess.Popen(command, env=cluster | {"PATH": f"{tmp_path}/bin:{cluster['PATH']}"}) as deploying:
        try:
            job = wait_until(lambda: read("job", "sdtriton-export-1"))
            with subprocess.Popen(["timeout", "120", *here(pod_of(job)["containers"][0], tmp_path)]) as receiving:
                wait_until((tmp_path / "volume").exists)
                patch = '--patch={"status": {"active": 1, "ready": 1}}'
                run(*kubectl, "patch", "job/sdtriton-export-1", "--subresource=status", patch, env=cluster)
            assert (receiving.returncode, deploying.wait(60)) == (0, 0)
        finally:
            deploying.kill()
    run(*here(pod_of(read("deployment", "sdtriton-triton"))["initContainers"][0], tmp_path))
    assert open_repository(tmp_path / "pod/models") == open_repository(repository)
    assert LoraFolder(tmp_path / "pod/models", "sd").names() == ["style"]


def test_one_export_is_built_once_for_each_kind_of_gpu(tmp_path):
    model = "me/$(HOME) 'x'"
    objects = objects_of(render("--model", model, "--set", "export.flags={--max-batch,8}"))
    triton, environment = pod_of(objects["Deployment", "triton"]), {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    note = "import json, os, sys; os.makedirs(sys.argv[-1], exist_ok=True); print(json.dumps(sys.argv[1:]))"
    write_program(tmp_path / "bin/ops", f'{sys.executable} -c "{note}" "$@" >> {tmp_path}/calls')
    write_program(tmp_path / "bin/nvidia-smi", 'echo "$GPU"; echo "$GPU"')
    for _ in range(2):
        run(*here(pod_of(objects["Job", "export-1"])["containers"][0], tmp_path), env=environment)
    for gpu in ("NVIDIA L4", "Tesla T4", "NVIDIA L4"):
        run(*here(triton["initContainers"][0], tmp_path), env=environment | {"GPU": gpu})
    export, *builds = map(json.loads, (tmp_path / "calls").read_text().splitlines())
    assert export[:-2] == ["export", f"--model={model}", "--target=cuda", "--defer-build", "--max-batch", "8"]
    assert len(builds) == 2 and (tmp_path / "pod/models").resolve(strict=True).name == "built-for-NVIDIA-L4"

    servers = [pod_of(objects["Deployment", name])["containers"][0] for name in ("triton", "gateway")]
    for name, *flags in (export, *builds, *(container["command"][1:] for container in servers)):
        assert group.commands[name].make_context(name, flags)
    for container in (*triton["initContainers"], *triton["containers"]):
        assert container["resources"]["limits"] == {"nvidia.com/gpu": 1}


def test_only_the_gateway_reaches_triton_and_keda_asks_it_with_the_key():
    environment = NO_CLUSTER | {"SDTRITON_API_KEY": "not-for-logs"}
    objects = objects_of(render("--model", "demo", "--set", "autoscaling.kind=keda", env=environment))
    labels = {
        name: objects["Deployment", name]["spec"]["template"]["metadata"]["labels"] for name in ("triton", "gateway")
    }
    policy = objects["NetworkPolicy", "triton"]["spec"]
    assert policy["podSelector"]["matchLabels"] == labels["triton"] == objects["Service", "triton"]["spec"]["selector"]
    del labels["gateway"]["sdtriton/store"]
    assert policy["ingress"][0]["from"] == [{"podSelector": {"matchLabels": labels["gateway"]}}]
    assert [rule["ports"] for rule in policy["ingress"]] == [[{"port": 8001}], [{"port": 8002}]]
    assert "replicas" not in objects["Deployment", "triton"]["spec"]
    assert objects["TriggerAuthentication", "gateway"]["spec"]["secretTargetRef"][0]["name"] == "sdtriton-key"
    assert base64.b64decode(objects["Secret", "key"]["data"]["api-key"]) != b"not-for-logs"


@pytest.mark.parametrize("target", ["cuda", "cpu"])
def test_each_pod_can_be_placed(target):
    def places(*parts):
        settings = [f"--set={part}.nodeSelector.pool={part},{part}.tolerations[0].key={part}" for part in parts]
        objects = objects_of(render("--model", "demo", "--target", target, *settings))
        pods = map(pod_of, (objects["Deployment", "gateway"], objects["Job", "export-1"]))
        return [[*pod["nodeSelector"].values(), *(each["key"] for each in pod["tolerations"])] for pod in pods]

    assert places("triton", "gateway", "export") == [["gateway"] * 2, ["export"] * 2]
    assert places("triton") == [[], {"cpu": ["triton"] * 2, "cuda": []}[target]]


def test_the_hpa_counts_a_shared_backlog_once(demo_repository, tmp_path):
    repository = shutil.copytree(demo_repository, tmp_path / "models")
    for folder in list(repository.glob("sd*")):
        shutil.copytree(folder, folder.with_name("other" + folder.name.removeprefix("sd")))
    manifest = repository / "other/manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "name": "other"}))

    def selectors(folder):
        objects = objects_of(render("--repository", folder, "--set", "autoscaling.kind=hpa"))
        metrics = objects["HorizontalPodAutoscaler", "triton"]["spec"]["metrics"]
        return [each["pods"]["metric"].get("selector") for each in metrics]

    assert selectors(repository) == [{"matchLabels": {"pipeline": name}} for name in ("other", "sd")]
    assert selectors(demo_repository) == [None]


def test_wrong_calls(tmp_path):
    need("helm")
    assert "does not exist" in error_of(*DEPLOY, "--dry-run", cwd=tmp_path)
    assert "run `ops export` here" in error_of(*DEPLOY, "--model", tmp_path, "--dry-run", status=2)
    assert "replcas" in error_of(*DEPLOY, "--model", "demo", "--set", "triton.replcas=3", "--dry-run", env=NO_CLUSTER)
    bare = {"PATH": str(Path(OPS).parent)}
    assert "`helm` is not installed" in error_of(*DEPLOY, "--model", "demo", "--dry-run", env=bare)
