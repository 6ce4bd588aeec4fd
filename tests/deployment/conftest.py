import json
import os
import secrets
import subprocess

import pytest

from support.chart import Namespace
from support.load import wait_until
from support.programs import daemon, free_ports, need, run


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """A real kube-apiserver with etcd, on loopback. It has no nodes, so no pod runs. Yields its users' environment."""
    need("helm", "kubectl", "kube-apiserver", "etcd", "openssl")
    folder, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex()
    port, *others = free_ports(3)
    etcd, peers = (f"http://127.0.0.1:{each}" for each in others)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
    (folder / "config").chmod(0o600)
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(folder / "config")}
    environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    etcd_flags = [f"--{flag}-urls={etcd}" for flag in ("listen-client", "advertise-client")]
    etcd_flags += [f"--{flag}-urls={peers}" for flag in ("listen-peer", "initial-advertise-peer")]
    api_flags = (
        f"--etcd-servers={etcd} --secure-port={port} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
        "--cert-dir=. --endpoint-reconciler-type=none --token-auth-file=tokens.csv --authorization-mode=RBAC "
        "--service-account-issuer=test --service-account-key-file=accounts.key "
        "--service-account-signing-key-file=accounts.key --service-cluster-ip-range=10.0.0.0/24"
    )
    with (
        daemon(
            folder,
            "etcd",
            *etcd_flags,
            f"--initial-cluster=default={peers}",
            env=environment | {"ETCD_UNSUPPORTED_ARCH": "arm64"},
        ),
        daemon(folder, "kube-apiserver", *api_flags.split(), env=environment) as api,
    ):

        def is_ready():
            assert api.poll() is None, (folder / "kube-apiserver.log").read_text()[-2000:]
            with pytest.raises(subprocess.TimeoutExpired):
                api.wait(1)
            return not subprocess.run(
                ["kubectl", "get", "--raw=/readyz"], env=environment, capture_output=True
            ).returncode

        wait_until(is_ready)
        yield environment


@pytest.fixture
def namespace(cluster):
    return Namespace(f"test-{secrets.token_hex(4)}", cluster)
