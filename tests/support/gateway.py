"""Calls to the gateway, as programs make them."""

import json
import os
import socket
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx2
import openai

from .commands import running

PROMPT = "a red circle on a blue background"
QUICK = {"prompt": PROMPT, "steps": 2, "size": "32x32"}
GENERATIONS, EDITS = "/v1/images/generations", "/v1/images/edits"


def sdk(server, **options):
    return openai.OpenAI(base_url=f"{server.gateway}/v1", **{"api_key": "unused", **options})


def http(server, **options):
    return httpx2.Client(base_url=server.gateway, trust_env=False, timeout=300, **options)


def gateway_over(*flags, key=""):
    return running("gateway", "--api-port", 0, *flags, env=os.environ | {"SDTRITON_API_KEY": key})


def problem_of(response, status):
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code", "request_id"}
    return response.json()["error"]


def events_of(response):
    return (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line.startswith("data: "))


@contextmanager
def half_sent(url, headers, start=b"", path=GENERATIONS):
    """A request whose body has only begun. Yields the connection."""
    address = urlsplit(url)
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        lines = "".join(f"{name}: {value}\r\n" for name, value in {"Host": address.netloc, **headers}.items())
        connection.sendall(f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode() + start)
        yield connection
