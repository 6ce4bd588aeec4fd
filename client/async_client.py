from __future__ import annotations

import asyncio
import base64
import json
from typing import TYPE_CHECKING, Any

from .encoding import encode_inputs
from .errors import InvalidRequestError, PipelineNotFoundError
from .fields import DESCRIPTION_PARAMETER, NAME_PATTERN, Settings
from .result import Result
from .transport import DEFAULT_URL, Address, Transport

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AsyncClient:
    """Gets pictures from the pipeline `name` at `http://HOST:PORT` or `grpc://HOST:PORT`.

    `timeout` is in seconds a call. By default a call waits as long as its picture takes.
    """

    def __init__(self, url: str = DEFAULT_URL, name: str = "sd", *, timeout: float | None = None) -> None:
        if not NAME_PATTERN.fullmatch(name):
            raise InvalidRequestError(f"{name!r} is not a pipeline's name; names match {NAME_PATTERN.pattern}")
        self._address = Address.parse(url)
        self._name = name
        self._timeout = timeout
        self._transport: Transport | None = None

    async def generate(self, prompt: str, **settings: Unpack[Settings]) -> Result:
        """Makes one picture. The keywords are the pipeline's inputs."""
        encoding = settings.get("output_encoding") or "binary"
        # Reading or compressing a photo can take seconds, which other tasks should not wait for.
        tensors = await asyncio.to_thread(encode_inputs, {**settings, "prompt": prompt, "output_encoding": encoding})
        transport = self._connect()
        try:
            image, info = await transport.infer(self._name, tensors)
        except PipelineNotFoundError as error:
            served = ", ".join(await self._pipelines()) or "none"
            raise PipelineNotFoundError(f"The server has no pipeline named {self._name!r}; it has: {served}") from error
        return Result(base64.b64decode(image) if encoding == "base64" else image, json.loads(info))

    async def status(self) -> dict[str, Any]:
        """Whether the server is ready, and each pipeline's source, defaults and limits."""
        transport = self._connect()
        return {
            "triton_version": await transport.version(),
            "ready": await transport.is_ready(),
            "pipelines": await self._pipelines(),
        }

    async def close(self) -> None:
        transport, self._transport = self._transport, None
        if transport:
            await transport.close()

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _connect(self) -> Transport:
        if self._transport is None:
            self._transport = Transport(self._address, self._timeout)
        return self._transport

    async def _pipelines(self) -> dict[str, Any]:
        transport = self._connect()
        pipelines = {}
        for model in filter(NAME_PATTERN.fullmatch, await transport.ready_models()):
            if description := (await transport.parameters(model)).get(DESCRIPTION_PARAMETER):
                pipelines[model] = json.loads(description)
        return pipelines
