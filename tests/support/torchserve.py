"""How TorchServe's callers call it, and what TorchServe 0.12 answers.

`tests/gateway/test_torchserve_routes.py` holds the gateway to these, and `test_real_torchserve.py` holds TorchServe.
"""

import base64
import io
import os
import uuid
from pathlib import Path

import requests
from PIL import Image

from .commands import OPS
from .pictures import file_of, make_photo
from .programs import run

EXAMPLE = Path(__file__).parents[2] / "examples/torchserve"
PHOTO = make_photo(48, 32)
PNG = file_of(PHOTO)
BASE64 = base64.b64encode(PNG).decode()

# The arguments of `requests.request`, for each way to send a photo.
WAYS_TO_SEND = {
    "bytes": lambda: {"data": PNG},
    "put": lambda: {"method": "PUT", "data": io.BytesIO(PNG)},
    "typed": lambda: {"data": PNG, "headers": {"Content-Type": "image/png"}},
    "mistyped as JSON": lambda: {"data": PNG, "headers": {"Content-Type": "application/json"}},
    "mistyped as multipart": lambda: {"data": PNG, "headers": {"Content-Type": "multipart/form-data"}},
    "chunked": lambda: {"data": iter([PNG[:1], PNG[1:300], PNG[300:]])},
    "base64": lambda: {"data": BASE64, "headers": {"Content-Type": "text/plain"}},
    "data file": lambda: {"files": {"data": PNG}},
    "body file": lambda: {"files": {"body": PNG}},
    "data with no file name": lambda: {"files": {"data": (None, PNG)}},
    "data twice": lambda: {"files": [("data", b"the last counts"), ("data", PNG)]},
    "URL-encoded": lambda: {"data": {"data": PNG}},
    "JSON": lambda: {"json": {"data": BASE64}},
}
# curl's flags, where `{}` is the photo's path.
CURL_WAYS = (
    ("-T", "{}", "-H", "Expect: 100-continue"),
    ("-T", "{}", "-H", "Transfer-Encoding: chunked"),
    ("--data-binary", "@{}", "-H", "Content-Type: application/octet-stream"),
    ("-F", "data=@{}"),
    ("-F", "data=<{}"),
)
# For each path that a photo can't be sent to: the error's type, and how its message starts.
NOT_FOUND = {
    "/predictions/absent": ("ModelNotFoundException", "Model not found: absent"),
    "/predictions/sd/9.9": ("ModelVersionNotFoundException", "Model version: 9.9 does not exist for model: sd"),
    "/predictions": ("ResourceNotFoundException", ""),
}
PING_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
HEALTHY = {"status": "Healthy"}
QUEUE_IS_FULL = (503, "ServiceUnavailableException")
HANDLER_RAISED = (503, "InternalServerException")


def export_example(repository, *flags):
    """Exports the demo model as the worked example of docs/moving.md does."""
    environment = os.environ | {"PATH": f"{Path(OPS).parent}:{os.environ['PATH']}"}
    flags = ("--target", "cpu", "--max-size", "512x512", "--repository", repository, *flags)
    run("sh", EXAMPLE / "export.sh", "demo", *flags, env=environment)


def call(url, method="POST", key=None, headers=None, **arguments):
    headers = dict(headers or {})
    if key:
        headers["Authorization"] = f"Bearer {key}"
    with requests.Session() as session:
        session.trust_env = False
        response = session.request(method, url, headers=headers, timeout=300, **arguments)
    assert uuid.UUID(response.headers["x-request-id"])
    return response


def curl(url, flags, folder, *more):
    """Returns the response's body."""
    (folder / "photo.png").write_bytes(PNG)
    flags = [flag.format("photo.png") for flag in flags]
    run("curl", "-sS", "--noproxy", "*", "--fail", url, *flags, *more, "-o", "answer", cwd=folder)
    return (folder / "answer").read_bytes()


def picture_of(response):
    assert response.status_code == 200, response.text
    return Image.open(io.BytesIO(response.content))


def failure_of(response):
    """Returns the status and the type of an error in TorchServe's format."""
    body = response.json()
    assert body.keys() - {"request_id"} == {"code", "type", "message"} and body["code"] == response.status_code, body
    assert response.headers["content-type"] == "application/json"
    return body["code"], body["type"]


def message_of(response, status=400):
    assert failure_of(response)[0] == status, response.text
    return response.json()["message"]
