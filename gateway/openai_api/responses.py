"""Writes the JSON of a response with images."""

import json
from typing import Any

import pybase64
from starlette.datastructures import Headers
from starlette.responses import Response

from ...client import Result
from ..http.proxies import public_url


def wants_links(response_format: str | None, headers: Headers) -> bool:
    """With no `response_format` an image is sent with a link too, since LangChain reads `url` whatever the model."""
    if response_format:
        return response_format == "url"
    # Open WebUI, which calls with aiohttp, would then prefer the link, and it fetches none from a private address.
    return "aiohttp" not in headers.get("user-agent", "")


def links_to(names: list[str], headers: Headers) -> list[str]:
    """Takes the pictures' names in the store, which are their links' paths too."""
    return [f"{public_url(headers)}/{name}" for name in names]


def images_response(
    results: list[Result], links: list[str] | None, response_format: str | None, pipeline: str, created: float
) -> Response:
    """Returns a response that is not streamed. Its body is joined by hand; see `json_with_image`."""
    head = json.dumps({"created": int(created), **describe_image(results[0], pipeline)}).encode()
    parts = [head.removesuffix(b"}"), b', "data": [']
    for index, result in enumerate(results):
        if index > 0:
            parts.append(b", ")
        link = {"url": links[index]} if links else {}
        if link and response_format == "url":
            parts.append(json.dumps({**link, "info": result.info}).encode())
        else:
            parts += json_with_image(link, result)
    return Response(b"".join([*parts, b"]}"]), media_type="application/json")


def json_with_image(body: dict[str, Any], result: Result) -> list[bytes]:
    """Returns the JSON of `body` with `info` and `b64_json` added, in parts, so that the image is copied only once.

    Base64 needs no escaping, and `json.dumps` would take milliseconds to find that out.
    """
    head = json.dumps({**body, "info": result.info}).encode()
    return [head.removesuffix(b"}"), b', "b64_json": "', pybase64.b64encode(result.data), b'"}']


def describe_image(result: Result, pipeline: str) -> dict[str, str]:
    size = f"{result.info['width']}x{result.info['height']}"
    return {"model": pipeline, "size": size, "output_format": result.info["output_format"], "background": "opaque"}
