"""What a later deploy keeps and changes, on a real API server."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from sdtriton.deployment.kubernetes.release import CHART
from support.chart import DEPLOY, here, objects_of, pod_of
from support.commands import OPS
from support.load import wait_until
from support.programs import daemon, need

pytestmark = pytest.mark.xdist_group("kubernetes")
TRITON, GATEWAY = "deployment/sdtriton-triton", "deployment/sdtriton-gateway"
RELEASED = "e3cfb67"
# A job can't have the second without the first.
FAILURE_CONDITIONS = ("FailureTarget", "Failed")


def replicas(namespace, deployment=TRITON):
    return namespace.read(deployment)["spec"]["replicas"]


def init_container(namespace, revision, name):
    containers = pod_of(namespace.read(f"job/sdtriton-export-{revision}"))["initContainers"]
    return next(each for each in containers if each["name"] == name)


def export_name(namespace):
    return namespace.read(TRITON)["metadata"]["annotations"]["sdtriton/export"]


def test_autoscaling_starts_from_the_replicas_that_run(namespace):
    namespace.deploy("--replicas", 4)
    namespace.deploy("--replicas", 2, "--set", "autoscaling.kind=hpa,autoscaling.maxReplicas=8")
    assert replicas(namespace) == 4
    # As the autoscaler does.
    namespace.kubectl("scale", TRITON, "--replicas=7")
    namespace.deploy("--image", "mine:2")
    assert replicas(namespace) == 7
    namespace.deploy("--set", "autoscaling.kind=none")
    assert replicas(namespace) == 2


def test_kubectl_scale_holds_until_a_count_is_asked_for(namespace):
    namespace.deploy("--replicas", 2)
    namespace.kubectl("scale", TRITON, GATEWAY, "--replicas=5")
    namespace.helm("upgrade", "sdtriton", CHART, "--reuse-values")
    namespace.deploy("--image", "mine:2")
    assert (replicas(namespace), replicas(namespace, GATEWAY)) == (5, 5)
    namespace.deploy("--replicas", 2, "--set", "gateway.replicas=1")
    assert (replicas(namespace), replicas(namespace, GATEWAY)) == (2, 1)


def test_a_dry_run_has_the_earlier_values_and_none_of_the_secrets(namespace):
    assert ("Job", "export-1") in objects_of(namespace.deploy("--dry-run"))
    assert namespace.read("namespace", namespace.name) is None
    namespace.deploy("--image", "mine:1", "--replicas", 3, SDTRITON_API_KEY="my-key", HF_TOKEN="my-token")
    text = namespace.deploy("--dry-run", "--set", "triton.maxWait=30")
    triton = objects_of(text)["Deployment", "triton"]
    assert (triton["spec"]["replicas"], pod_of(triton)["containers"][0]["image"]) == (3, "mine:1")
    assert "--max-wait=30" in text and "--max-wait=30" not in json.dumps(namespace.read(TRITON))
    assert ("Secret", "export") in objects_of(text)
    for secret in ("my-key", "my-token"):
        assert secret not in text and base64.b64encode(secret.encode()).decode() not in text


@pytest.mark.slow
def test_the_volume_outlives_the_release(namespace):
    namespace.deploy()
    before = namespace.read("pvc/sdtriton-models")["metadata"]["uid"]
    namespace.helm("uninstall", "sdtriton")
    assert namespace.read(TRITON) is None
    namespace.deploy()
    claim = namespace.read("pvc/sdtriton-models")["metadata"]
    assert claim["uid"] == before and "deletionTimestamp" not in claim


@pytest.mark.slow
def test_a_new_key_in_a_secret_of_the_users_restarts_the_gateway(namespace):
    namespace.kubectl("create", "namespace", namespace.name)
    namespace.kubectl("create", "secret", "generic", "mine", "--from-literal=api-key=old")
    namespace.deploy("--set", "apiKey.existingSecret=mine")
    before = namespace.read(GATEWAY)["spec"]["template"]
    namespace.kubectl("patch", "secret/mine", '--patch={"stringData": {"api-key": "new"}}')
    namespace.deploy()
    assert namespace.read(GATEWAY)["spec"]["template"] != before


@pytest.mark.slow
def test_a_pod_monitor_is_made_where_the_operator_is(namespace):
    namespace.deploy("--set", "podMonitor.labels.release=stack")
    assert "PodMonitor" not in namespace.helm("get", "manifest", "sdtriton")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "podmonitors.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "names": {"kind": "PodMonitor", "plural": "podmonitors"},
            "scope": "Namespaced",
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }
    namespace.kubectl("apply", "--filename=-", input=json.dumps(definition))
    wait_until(lambda: namespace.read("podmonitors"))
    namespace.deploy()
    monitor, pod = namespace.read("podmonitor/sdtriton-triton"), namespace.read(TRITON)["spec"]["template"]
    assert monitor["metadata"]["labels"]["release"] == "stack"
    assert monitor["spec"]["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert pod["metadata"]["labels"][monitor["spec"]["jobLabel"]] == "sdtriton"
    ports = {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
    assert [ports[each["port"]] for each in monitor["spec"]["podMetricsEndpoints"]] == [8002]


@pytest.fixture
def controllers(cluster, tmp_path):
    """Kubernetes' own controller of deployments. It makes their replica sets, and nothing makes pods."""
    need("kube-controller-manager")
    flags = ("--controllers=deployment", "--leader-elect=false", "--secure-port=0")
    with daemon(tmp_path, "kube-controller-manager", f"--kubeconfig={cluster['KUBECONFIG']}", *flags, env=cluster):
        yield


def replica_sets(namespace):
    """Triton's: how many pods each image is to have."""
    found = namespace.read("replicasets", "--selector=app.kubernetes.io/component=triton")["items"]
    return {pod_of(each)["containers"][0]["image"]: each["spec"]["replicas"] for each in found}


def has_caught_up(namespace):
    deployment = namespace.read(TRITON)
    return deployment["status"].get("observedGeneration") == deployment["metadata"]["generation"]


@pytest.mark.slow
def test_with_no_spare_device_no_replica_stops_before_the_export_exists(namespace, controllers, tmp_path):
    namespace.deploy("--image", "old", "--set", "triton.spareDevice=false")
    wait_until(lambda: replica_sets(namespace) == {"old": 2})
    namespace.deploy("--image", "never-exported")
    stale = here(pod_of(namespace.read("job/sdtriton-rollout-2"))["containers"][0], tmp_path)
    stale_export = export_name(namespace)
    namespace.deploy("--image", "new")
    wait_until(lambda: has_caught_up(namespace))
    assert replica_sets(namespace) == {"old": 2}

    # What the node gives the job's pod.
    pod = pod_of(namespace.read("job/sdtriton-rollout-3"))
    server = yaml.safe_load(Path(namespace.environment["KUBECONFIG"]).read_text())["clusters"][0]["cluster"]
    (tmp_path / "account").mkdir()
    (tmp_path / "account/token").write_text(namespace.kubectl("create", "token", pod["serviceAccountName"]).strip())
    (tmp_path / "account/ca.crt").symlink_to(server["certificate-authority"])
    environment = {
        "PATH": str(Path(sys.executable).parent),
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": server["server"].rpartition(":")[2],
    }
    with subprocess.Popen(here(pod["containers"][0], tmp_path), env=environment) as resuming:
        try:
            (tmp_path / "volume" / stale_export / "exported").mkdir(parents=True)
            assert "422" in subprocess.run(stale, env=environment, capture_output=True, text=True).stderr
            assert resuming.poll() is None and namespace.read(TRITON)["spec"]["paused"]
            (tmp_path / "volume" / export_name(namespace) / "exported").mkdir(parents=True)
            assert resuming.wait(60) == 0
        finally:
            resuming.kill()
    wait_until(lambda: replica_sets(namespace) == {"old": 1, "new": 1})


@pytest.mark.parametrize("claim", ["", "mine"])
@pytest.mark.slow
def test_a_volume_that_user_1000_cannot_write_to(namespace, tmp_path, claim):
    """This test plays the node and the controller of jobs. The chart's own volume is taken over, and no other."""
    command = [OPS, *DEPLOY, "--namespace", namespace.name, "--model", "demo", f"--set=models.existingClaim={claim}"]
    with subprocess.Popen(command, env=namespace.environment, stderr=subprocess.PIPE, text=True) as deploying:
        try:
            job = wait_until(lambda: namespace.read("job/sdtriton-export-1"))
            (rule,) = job["spec"]["podFailurePolicy"]["rules"]
            # Root can write to any folder, but for one that is not there.
            check = here(init_container(namespace, 1, rule["onExitCodes"]["containerName"]), tmp_path)
            assert [subprocess.run(check, capture_output=True).returncode] == rule["onExitCodes"]["values"]
            failed = [{"type": each, "status": "True", "reason": "PodFailurePolicy"} for each in FAILURE_CONDITIONS]
            namespace.set_status("job/sdtriton-export-1", conditions=failed, startTime="2026-01-01T00:00:00Z")
            if claim:
                assert "models.takeOwnership=true" in deploying.communicate(timeout=60)[1]
                assert deploying.returncode == 1 and not namespace.read("job/sdtriton-export-2")
            else:
                first, *_ = pod_of(wait_until(lambda: namespace.read("job/sdtriton-export-2")))["initContainers"]
                assert first["securityContext"]["runAsUser"] == 0 and "chown 1000:1000" in first["command"][-1]
        finally:
            deploying.kill()


@pytest.mark.parametrize("server_side", ["true", "false"])
@pytest.mark.slow
def test_a_release_of_the_first_chart_upgrades(namespace, tmp_path, server_side):
    """Helm 3 applied on the client's side."""
    git = ["git", "-C", Path(__file__).parents[2], "archive", f"{RELEASED}:ops/deploy/chart"]
    if (archive := subprocess.run(git, capture_output=True)).returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASED}")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    settings = "image=mine:1,export.model=demo,triton.replicas=4,gateway.replicas=3,gateway.serviceType=LoadBalancer"
    flags = ("--create-namespace", f"--server-side={server_side}", f"--set={settings}")
    namespace.helm("install", "sdtriton", tmp_path, *flags)
    namespace.set_status("service/sdtriton-gateway", loadBalancer={"ingress": [{"hostname": "pictures.example.com"}]})
    namespace.kubectl("scale", TRITON, "--replicas=6")
    kept = ("secret/sdtriton-key", TRITON, GATEWAY)
    key, triton, _ = namespace.read(*kept)["items"]

    namespace.deploy("--set", "autoscaling.kind=hpa")
    new_key, new_triton, gateway = namespace.read(*kept)["items"]
    # The same export, from the same volume.
    assert new_key["data"] == key["data"] and pod_of(new_triton)["volumes"] == pod_of(triton)["volumes"]
    assert pod_of(new_triton)["initContainers"][0]["command"] == pod_of(triton)["initContainers"][0]["command"]
    assert (new_triton["spec"]["replicas"], gateway["spec"]["replicas"]) == (6, 3)
    assert namespace.read("service/sdtriton-gateway")["spec"]["sessionAffinity"] == "None"
    assert pod_of(gateway)["volumes"][0]["persistentVolumeClaim"]["claimName"] == "sdtriton-store"
    assert namespace.read("pvc/sdtriton-store")["spec"]["accessModes"] == ["ReadWriteOnce"]
    namespace.deploy("--set", "autoscaling.kind=none", "--replicas", 2)
    assert replicas(namespace) == 2
