"""Fits docker-compose.yml to one repository on this machine."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from .image import FILES

_MODELS = "/srv/sdtriton/models"
_CONTAINER_PORTS = {"api": 8080, "http": 8000, "grpc": 8001, "metrics": 8002}


def render(
    repository: Path, target: str, model: str | None, ports: dict[str, int], context: Path, monitoring: bool
) -> str:
    """The service `export` exports `model`, or else builds the repository's engines. Then `triton` serves it."""
    # Through JSON, so that the services no longer share what YAML's anchors gave them.
    template = json.loads(json.dumps(yaml.safe_load((FILES / "docker-compose.yml").read_text(encoding="utf-8"))))
    suffix = "-cpu" if target == "cpu" else ""
    export, triton = (template["services"][name + suffix] for name in ("export", "triton"))
    owner = repository.stat() if repository.exists() else None
    user, group = (owner.st_uid, owner.st_gid) if owner else (os.getuid(), os.getgid())
    for service in (export, triton):
        del service["profiles"]
        # Never as root.
        if user:
            service["user"] = f"{user}:{group}"
        caches = [volume for volume in service["volumes"] if not volume.endswith(_MODELS)]
        service["volumes"] = [_bind(repository, _MODELS, read_only=service is triton), *caches]
    export["build"] = _literal(context)
    export["command"] = ["ops", "build"]
    if model:
        source = Path(model).expanduser()
        if model != "demo" and source.exists():
            # A file keeps the name that it was given, since a link in a cache points to one with no extension.
            model = f"/source/{source.name if source.is_file() else source.resolve().name}"
            export["volumes"].append(_bind(source, model, read_only=True))
        export["command"] = ["ops", "export", f"--target={target}", f"--model={_literal(model)}"]
    triton["depends_on"] = {"export": triton["depends_on"]["export" + suffix]}
    triton["ports"] = [f"127.0.0.1:{port}:{_CONTAINER_PORTS[protocol]}" for protocol, port in ports.items()]
    fitted = {"name": template["name"], "services": {"export": export, "triton": triton}, "volumes": {"cache": None}}
    for name in ("prometheus", "grafana") if monitoring else ():
        service = fitted["services"][name] = template["services"][name]
        del service["profiles"]
        for number, (source, place, *_) in enumerate(volume.split(":") for volume in service["volumes"]):
            if source.startswith("./"):
                service["volumes"][number] = _bind(context / source, place, read_only=True)
            else:
                fitted["volumes"][source] = None
    return yaml.safe_dump(fitted, sort_keys=False)


def _bind(path: Path, target: str, read_only: bool) -> dict[str, Any]:
    return {"type": "bind", "source": _literal(path.resolve()), "target": _literal(target), "read_only": read_only}


def _literal(text: object) -> str:
    """Compose reads `$` as the start of a variable."""
    return str(text).replace("$", "$$")
