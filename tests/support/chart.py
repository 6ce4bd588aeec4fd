"""The Helm chart's objects, and its pods' commands with no container."""

import json
import os
import subprocess

import yaml

from support.commands import ops
from support.programs import need, run

DEPLOY = ("deploy", "kubernetes")
# So that no test asks the cluster of whoever runs it.
NO_CLUSTER = {name: value for name, value in os.environ.items() if not name.startswith("KUBE")} | {"KUBECONFIG": "none"}


def render(*flags, env=NO_CLUSTER):
    need("helm")
    return ops(*DEPLOY, "--dry-run", *flags, env=env).stdout


def objects_of(text):
    return {
        (each["kind"], each["metadata"]["name"].removeprefix("sdtriton-")): each for each in yaml.safe_load_all(text)
    }


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def here(container, folder):
    """Its command as Kubernetes reads it, with its volumes in this folder."""
    (folder / "pod").mkdir(exist_ok=True)
    return [word.replace("$$", "$").replace("/srv/", f"{folder}/") for word in container["command"]]


def write_program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


class Namespace:
    """One on the tests' API server, as a user works in it."""

    def __init__(self, name, environment):
        self.name, self.environment = name, environment

    def deploy(self, *flags, **variables):
        command = (*DEPLOY, "--namespace", self.name, "--model", "demo", "--no-wait", *flags)
        return ops(*command, env=self.environment | variables).stdout

    def helm(self, *words):
        return run("helm", f"--namespace={self.name}", *words, env=self.environment)

    def kubectl(self, *words, **options):
        return run("kubectl", f"--namespace={self.name}", *words, env=self.environment, **options)

    def read(self, *words):
        """None if there is no such object."""
        command = ["kubectl", f"--namespace={self.name}", "get", "--output=json", *words]
        return json.loads(subprocess.run(command, env=self.environment, capture_output=True).stdout or "null")

    def set_status(self, name, **status):
        self.kubectl("patch", name, "--subresource=status", "--patch", json.dumps({"status": status}))
