"""Adapts the project's docker-compose.yml to one repository on this machine."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ...pipeline.spec.manifest import DEMO_MODELS, STATE_FOLDER
from .image import FILES

_MODELS_FOLDER = "/srv/sdtriton/models"
_CONTAINER_PORTS = {"api": 8080, "http": 8000, "grpc": 8001, "metrics": 8002}

# One entry under the compose file's `services`.
Service = dict[str, Any]


@dataclass(frozen=True)
class ComposeOptions:
    """What to serve with Docker Compose, and how."""

    repository: Path
    target: str
    # A model to export into the repository first. With None, the repository's engines are built instead.
    model: str | None
    # The host's port for each of api, http, grpc and metrics.
    ports: dict[str, int]
    monitoring: bool


def render_compose_file(options: ComposeOptions, build_context: Path) -> str:
    """Returns the YAML. Its service `export` prepares the repository, and then `triton` serves it."""
    template = _read_template()
    suffix = "-cpu" if options.target == "cpu" else ""
    export = template["services"]["export" + suffix]
    triton = template["services"]["triton" + suffix]

    _mount_repository(export, options.repository, read_only=False)
    export["build"] = _escape(build_context)
    _set_export_command(export, options)
    _mount_repository(triton, options.repository, read_only=True)
    # Only the store may be written. It stays in the repository, where `ops keys` on the host finds it too.
    triton["volumes"].append(_bind_mount(options.repository / STATE_FOLDER, f"{_MODELS_FOLDER}/{STATE_FOLDER}", False))
    triton["depends_on"] = {"export": triton["depends_on"]["export" + suffix]}
    triton["ports"] = [f"127.0.0.1:{port}:{_CONTAINER_PORTS[protocol]}" for protocol, port in options.ports.items()]

    services = {"export": export, "triton": triton}
    named_volumes = ["cache"]
    if options.monitoring:
        for name in ("prometheus", "grafana"):
            services[name] = template["services"][name]
            named_volumes += _named_volumes(services[name])
            _mount_config_files(services[name], build_context)
    # The file holds only the services that are wanted, so none needs a Compose profile to select it.
    for service in services.values():
        del service["profiles"]
    content = {"name": template["name"], "services": services, "volumes": dict.fromkeys(named_volumes)}
    return yaml.safe_dump(content, sort_keys=False)


def _read_template() -> dict[str, Any]:
    template = yaml.safe_load((FILES / "docker-compose.yml").read_text(encoding="utf-8"))
    # YAML's anchors make the services share objects. A round trip through JSON gives each its own copies.
    return json.loads(json.dumps(template))


def _mount_repository(service: Service, repository: Path, read_only: bool) -> None:
    """Replaces the service's models volume with the repository, and runs the service as the repository's owner."""
    user, group = os.getuid(), os.getgid()
    if repository.exists():
        user, group = repository.stat().st_uid, repository.stat().st_gid
    # The containers never run as root. In that case they keep the template's user.
    if user != 0:
        service["user"] = f"{user}:{group}"
    other_volumes = [volume for volume in service["volumes"] if not volume.endswith(_MODELS_FOLDER)]
    service["volumes"] = [_bind_mount(repository, _MODELS_FOLDER, read_only), *other_volumes]


def _set_export_command(export: Service, options: ComposeOptions) -> None:
    """Makes the service export the model, or else build the engines. A model on this machine is mounted into it."""
    if not options.model:
        export["command"] = ["ops", "build"]
        return
    model = options.model
    source = Path(model).expanduser()
    if model not in DEMO_MODELS and source.exists():
        # A file keeps the name that it was given, since a link in a cache points to one with no extension.
        name = source.name if source.is_file() else source.resolve().name
        model = f"/source/{name}"
        export["volumes"].append(_bind_mount(source, model, read_only=True))
    export["command"] = ["ops", "export", f"--target={options.target}", f"--model={_escape(model)}"]


def _named_volumes(service: Service) -> list[str]:
    return [volume.split(":")[0] for volume in service["volumes"] if not volume.startswith("./")]


def _mount_config_files(service: Service, build_context: Path) -> None:
    """Points the mounts that are relative to a checkout at the same files in the build context."""
    for index, volume in enumerate(service["volumes"]):
        if volume.startswith("./"):
            source, target = volume.split(":")[:2]
            service["volumes"][index] = _bind_mount(build_context / source, target, read_only=True)


def _bind_mount(path: Path, target: str, read_only: bool) -> dict[str, Any]:
    return {"type": "bind", "source": _escape(path.resolve()), "target": _escape(target), "read_only": read_only}


def _escape(text: str | Path) -> str:
    """Doubles each `$`, which Compose would read as the start of a variable."""
    return str(text).replace("$", "$$")
