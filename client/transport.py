"""tritonclient's two protocols behind one interface, and its failures as typed errors."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeVar

import numpy as np
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from .address import Address, is_this_machine
from .errors import (
    AccessDeniedError,
    InvalidRequestError,
    PipelineNotFoundError,
    Reason,
    SdtritonError,
    ServerConnectionError,
    ServerError,
    UnavailableError,
)
from .protobuf_json import as_json
from .reason_codes import parse_error, without_ensemble_prefix
from .streams import Outputs, grpc_responses, http_responses

T = TypeVar("T")
Tensors = dict[str, np.ndarray]
# Of a request to Triton.
Parameters = dict[str, str | int]

KEY_PATTERN = re.compile("[!-~]*")
# By default gRPC waits ever longer, up to two minutes, to find a server that has restarted.
LOCAL_RECONNECT_SECONDS, _REMOTE_RECONNECT_SECONDS = 0.1, 1
# When a connection breaks, gRPC may fail its calls a moment before it changes the channel's state.
_CHANNEL_STATE_SECONDS = 0.25
# Triton's own errors have no reason code, and it gives a missing model several different statuses.
_TRITON_HAS_NO_MODEL = re.compile(r"(Request for )?unknown model|model '[^']*'.* is not ready$")


class NoAnswerInTimeError(ServerConnectionError):
    """The client's timeout passed."""


class NotConnectedError(ServerConnectionError):
    """No connection could be made, so the server has seen nothing of the request."""


def is_interruption(error: SdtritonError) -> bool:
    """Returns whether the server had the job and lost it, as when a process dies."""
    if isinstance(error, ServerConnectionError):
        return not isinstance(error, NotConnectedError)
    return error.reason is Reason.INTERRUPTED


def grpc_options(address: Address) -> list[tuple[str, int]]:
    """Returns the channel options: no limit on a message's size, and quick reconnection."""
    is_local = is_this_machine(address.target.rpartition(":")[0])
    backoff = round(1000 * (LOCAL_RECONNECT_SECONDS if is_local else _REMOTE_RECONNECT_SECONDS))
    return [
        ("grpc.max_send_message_length", -1),
        ("grpc.max_receive_message_length", -1),
        ("grpc.initial_reconnect_backoff_ms", backoff),
        ("grpc.max_reconnect_backoff_ms", backoff),
        # It would send even a call to this machine through the environment's proxy.
        ("grpc.enable_http_proxy", not is_local),
    ]


class Transport:
    """Calls one Triton server over HTTP or gRPC. Make it inside the event loop that will use it."""

    def __init__(self, address: Address, timeout: float | None, api_key: str | None = None) -> None:
        self._address = address
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout = timeout
        self._protocol: Any
        # Each protocol takes a while to import, and most programs need one.
        if address.grpc:
            import tritonclient.grpc.aio as grpc

            self._protocol = grpc
            self._network_errors: tuple[type[Exception], ...] = (OSError,)
            self._connecting_errors: tuple[type[Exception], ...] = ()
            self._triton = grpc.InferenceServerClient(
                address.target, ssl=address.tls, channel_args=grpc_options(address)
            )
        else:
            import aiohttp
            import tritonclient.http.aio as http

            self._protocol = http
            self._network_errors = (OSError, aiohttp.ClientError)
            self._connecting_errors = (aiohttp.ClientConnectorError,)
            # By default it gives a whole request 60 s, and an image may take longer. And with its 100 connections
            # taken, a cancel would wait for the very jobs that it is to end.
            self._triton = http.InferenceServerClient(address.target, conn_limit=0, conn_timeout=None, ssl=address.tls)

    async def infer(self, model: str, tensors: Tensors, parameters: Parameters | None = None) -> Tensors:
        inputs = self._as_inputs(tensors)
        answer = await self._call(self._triton.infer, model, inputs, parameters=parameters)
        response = answer.get_response()
        if self._address.grpc:
            return {output.name: answer.as_numpy(output.name) for output in response.outputs}
        return {output["name"]: answer.as_numpy(output["name"]) for output in response["outputs"]}

    async def stream(
        self, model: str, tensors: Tensors, parameters: Parameters | None, on_response: Callable[[Outputs], object]
    ) -> Tensors:
        """Calls a pipeline's `stream` model. It returns the response with the image, and passes on those before it."""

        async def read(headers: dict[str, str]) -> Tensors:
            if self._address.grpc:
                request = {"model_name": model, "inputs": self._as_inputs(tensors), "parameters": parameters}
                responses = grpc_responses(self._triton, request, headers)
            else:
                responses = http_responses(self._address, model, tensors, parameters or {}, headers)
            last = None
            # It is read to its end, since closing it early counts as a cancel.
            async with aclosing(responses):
                async for outputs in responses:
                    if "image" in outputs:
                        last = outputs
                    else:
                        on_response(outputs)
            if last is None:
                raise ServerConnectionError(self._no_answer_message)
            return {name: np.array([[last[name]]], object) for name in ("image", "info")}

        return await self._call(read)

    async def is_ready(self) -> bool:
        return await self._call(self._triton.is_server_ready)

    async def is_model_ready(self, model: str) -> bool:
        return await self._call(self._triton.is_model_ready, model)

    # Over either protocol, these four return the JSON that Triton's HTTP routes do.

    async def server_metadata(self) -> dict[str, Any]:
        return as_json(await self._call(self._triton.get_server_metadata))

    async def model_metadata(self, model: str) -> dict[str, Any]:
        return as_json(await self._call(self._triton.get_model_metadata, model))

    async def statistics(self, model: str = "") -> dict[str, Any]:
        return as_json(await self._call(self._triton.get_inference_statistics, model))

    async def config(self, model: str) -> dict[str, Any]:
        config = as_json(await self._call(self._triton.get_model_config, model))
        return config.get("config", config)

    async def close(self) -> None:
        await self._triton.close()

    def _as_inputs(self, tensors: Tensors) -> list[Any]:
        inputs = []
        for name, tensor in tensors.items():
            inputs.append(self._protocol.InferInput(name, list(tensor.shape), np_to_triton_dtype(tensor.dtype)))
            inputs[-1].set_data_from_numpy(tensor)
        return inputs

    async def _call(self, method: Callable[..., Awaitable[T]], *arguments: Any, **options: Any) -> T:
        """Calls one of tritonclient's methods, within the timeout, and raises its failure as one of our errors."""

        async def call_when_connected() -> T:
            was_connected = await self._wait_for_connection()
            try:
                return await method(*arguments, headers=dict(self._headers), **options)
            except InferenceServerException as error:
                raise await self._to_typed_error(error, was_connected) from error

        try:
            return await asyncio.wait_for(call_when_connected(), self._timeout)
        except asyncio.TimeoutError as error:
            raise NoAnswerInTimeError(f"{self._address.url} did not answer within {self._timeout} s") from error
        except self._connecting_errors as error:
            raise NotConnectedError(self._no_answer_message) from error
        except self._network_errors as error:
            raise ServerConnectionError(self._no_answer_message) from error

    async def _to_typed_error(self, error: InferenceServerException, was_connected: bool) -> SdtritonError:
        status = str(error.status()).removeprefix("StatusCode.")
        text = str(error.message() or status)
        if status in ("503", "UNAVAILABLE") and (unavailable := parse_error(text)):
            return unavailable

        message = without_ensemble_prefix(text)
        if _TRITON_HAS_NO_MODEL.match(message):
            return PipelineNotFoundError(message)
        if status in ("400", "413", "INVALID_ARGUMENT"):
            return InvalidRequestError(message)
        if status in ("401", "403", "429"):
            return AccessDeniedError(message)
        # A proxy sends these while the server behind it is down.
        if status in ("502", "504"):
            return ServerConnectionError(self._no_answer_message)
        # gRPC has one status for a broken connection and a busy server, so the channel's state tells them apart.
        if status == "UNAVAILABLE" and not was_connected:
            return NotConnectedError(self._no_answer_message)
        if status == "UNAVAILABLE" and await self._has_lost_connection():
            return ServerConnectionError(self._no_answer_message)
        if status in ("503", "UNAVAILABLE"):
            return UnavailableError(message)
        if status in ("404", "405", "501", "UNIMPLEMENTED"):
            return ServerConnectionError(f"What answers at {self._address.url} is not Triton; check the port")
        return ServerError(message)

    async def _wait_for_connection(self) -> bool:
        """Waits while a gRPC channel is connecting, and returns whether it succeeded. HTTP connects in each call."""
        if not self._address.grpc:
            return True
        while (state := self._channel.get_state(try_to_connect=True)).name in ("IDLE", "CONNECTING"):
            await self._channel.wait_for_state_change(state)
        return state.name == "READY"

    async def _has_lost_connection(self) -> bool:
        give_up_at = time.monotonic() + _CHANNEL_STATE_SECONDS
        while self._channel.get_state().name == "READY":
            if time.monotonic() > give_up_at:
                return False
            await asyncio.sleep(0.01)
        return True

    @property
    def _channel(self) -> Any:
        """tritonclient has no public way to ask for its gRPC channel's state."""
        return self._triton._channel

    @property
    def _no_answer_message(self) -> str:
        protocol = "gRPC" if self._address.grpc else "HTTP"
        return f"No answer from {self._address.url}; check that `ops serve` is running and this is its {protocol} port"
