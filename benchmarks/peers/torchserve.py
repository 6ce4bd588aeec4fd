"""Sets up a TorchServe on loopback, in a folder of its own."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from sdtriton.supervisor.ports import claim_ports

PACKAGES = ["torchserve==0.12.0", "pyyaml"]


def add_model(folder: Path, name: str, handler: Path, config: Mapping[str, int]) -> Path:
    """Makes an unpacked model archive of the handler and the files beside it, and returns its folder."""
    model = shutil.copytree(handler.parent, folder / "store" / name)
    (model / "MAR-INF").mkdir()
    about = {"modelName": name, "modelVersion": "1.0", "handler": handler.name, "configFile": "config.yaml"}
    (model / "MAR-INF/MANIFEST.json").write_text(json.dumps({"runtime": "python", "model": about}))
    (model / "config.yaml").write_text("".join(f"{key}: {value}\n" for key, value in config.items()))
    return model


def configure(folder: Path, properties: Mapping[str, int]) -> tuple[list[str], str]:
    """Returns the command that serves every model that was added, when run in `folder`, and the URL to call."""
    apis, grpc_apis = ("inference", "management", "metrics"), ("grpc_inference", "grpc_management")
    ports = claim_ports("127.0.0.1", dict.fromkeys((*apis, *grpc_apis), 0))
    lines = [
        *(f"{api}_address=http://127.0.0.1:{ports[api]}" for api in apis),
        *(f"{api}_address=127.0.0.1\n{api}_port={ports[api]}" for api in grpc_apis),
        "disable_system_metrics=true",
        *(f"{key}={value}" for key, value in properties.items()),
    ]
    (folder / "config.properties").write_text("\n".join(lines))
    command = "torchserve --start --foreground --ncs --ts-config config.properties --model-store store --models"
    models = [f"{model.name}={model.name}" for model in (folder / "store").iterdir()]
    return [*command.split(), *models], f"http://127.0.0.1:{ports['inference']}"
