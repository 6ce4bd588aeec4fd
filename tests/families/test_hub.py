"""Hugging Face's own client, against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sdtriton.export.demo import MODEL_FOLDER
from support.commands import error_of, ops
from support.tiny_transformers import tiny_transformer

COMMIT = "1" * 40
FILES = {str(path.relative_to(MODEL_FOLDER)): path for path in MODEL_FOLDER.rglob("*") if path.is_file()}
TWINS = {
    name.replace(".safetensors", ending): path
    for name, path in FILES.items()
    for ending in (".fp16.safetensors", ".non_ema.safetensors", ".bin")
    if name.endswith(".safetensors")
}
HELD = {**FILES, **TWINS, "unet/code.py": FILES["model_index.json"]}


class Hub(BaseHTTPRequestHandler):
    """It has one model, `me/gated`, with the branch `v2`."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        if "/me/gated/" not in path:
            return self.answer(404, code="RepoNotFound")
        if "/revision/" in path:
            found = json.dumps({"id": "me/gated", "sha": COMMIT}).encode()
            return self.answer(200, found) if path.endswith("/v2") else self.answer(404, code="RevisionNotFound")
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": oid(name)}
                for name, file in self.server.held.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        if self.headers["Authorization"] != "Bearer mine":
            return self.answer(401, code="GatedRepo")
        name = path.partition(f"/{COMMIT}/")[2]
        self.server.fetched.add(name)
        self.answer(200, self.server.held[name].read_bytes(), etag=oid(name))

    do_HEAD = do_GET

    def answer(self, status, body=b"", code="", etag=""):
        self.send_response(status)
        for header in {
            "Content-Length": len(body),
            "X-Error-Code": code,
            "ETag": etag,
            "X-Repo-Commit": COMMIT,
        }.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))


def oid(name):
    return hashlib.sha1(name.encode()).hexdigest()


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.held, server.fetched = HELD, set()
        server.variables = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        server.variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_gated_models_revision_is_fetched_with_one_set_of_weights(hub):
    code = (
        "from sdtriton.export.sources import *; open_source('me/gated', SourceOptions(revision='v2', variant='fp16'))"
    )
    subprocess.run([sys.executable, "-c", code], env=hub.variables | {"HF_TOKEN": "mine"}, check=True)
    assert hub.fetched == {name.replace(".safetensors", ".fp16.safetensors") for name in FILES}


def test_no_weights_are_fetched_for_a_pipeline_that_will_not_fit(hub, tmp_path):
    flags = ("--model", "me/gated", "--revision", "v2", "--defer-build", "--gpu-memory", 0.5)
    assert "does not fit in 0.5 GB" in error_of(
        "export", *flags, env=hub.variables | {"HF_TOKEN": "mine"}, cwd=tmp_path
    )
    assert hub.fetched == {name for name in FILES if not name.endswith(".safetensors")}
    assert not (tmp_path / "models").exists()


@pytest.mark.slow
def test_only_what_a_transformer_needs_is_fetched_and_only_if_it_fits(hub, made_once, tmp_path):
    folder = tiny_transformer("sd3", made_once)
    hub.held = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    # Stability's repositories also have the whole model as one file.
    hub.held["sd3.5_medium.safetensors"] = folder / "model_index.json"
    flags = ("export", "--model", "me/gated", "--revision", "v2", "--no-t5", "--engine", "torch")
    options = {"env": hub.variables | {"HF_TOKEN": "mine"}, "cwd": tmp_path}
    assert "does not fit" in error_of(*flags, "--target", "cuda", "--defer-build", "--gpu-memory", 0.5, **options)
    assert not any(name.endswith(".safetensors") for name in hub.fetched)
    ops(*flags, "--target", "cpu", **options)
    fetched = {name.partition("/")[0] for name in hub.fetched if name.endswith(".safetensors")}
    assert fetched == {"text_encoder", "text_encoder_2", "transformer", "vae"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("me/gated", "--revision", "v2"), "is gated; accept its terms"),
        (("me/gated", "--revision", "v3"), "has no branch, tag or commit 'v3'"),
        (("me/absent",), "neither a folder nor a model on Hugging Face"),
    ],
)
def test_a_download_that_fails_is_named(hub, tmp_path, flags, words):
    assert words in error_of("export", "--model", *flags, env=hub.variables, cwd=tmp_path)
