"""Lets a model call other models through its own Triton's port.

That is for calls that last as long as a job. Each BLS call would hold one of 32 threads, which responses need too.
"""

import asyncio
import os
from contextlib import suppress

import psutil

from ...client.address import Address, local_url
from ...client.errors import SdtritonError, ServerError
from ...client.transport import Parameters, Tensors, Transport
from ..state.run_folder import TRITON_URL_VARIABLE

_PROBE_SECONDS = 5


class OwnServer:
    """A connection to the Triton that runs this process. It is made when it is first needed."""

    def __init__(self) -> None:
        self._transport: Transport | None = None
        self._connecting = asyncio.Lock()

    async def warm_up(self) -> None:
        """Imports the protocol's libraries now, so that the first caller need not wait for that."""
        # A Triton that is started by hand opens its ports only once its models have loaded.
        if TRITON_URL_VARIABLE in os.environ:
            await self._connect()

    async def infer(self, model: str, inputs: Tensors, parameters: Parameters | None = None) -> Tensors:
        transport = await self._connect()
        return await transport.infer(model, inputs, parameters)

    async def close(self) -> None:
        if self._transport:
            await self._transport.close()

    async def _connect(self) -> Transport:
        async with self._connecting:
            if self._transport is None:
                url = os.environ.get(TRITON_URL_VARIABLE) or await _find_stock_triton()
                self._transport = Transport(Address.parse(url), timeout=None)
            return self._transport


async def _find_stock_triton() -> str:
    """Returns the URL of a Triton that was started by hand: the first of its ports that speaks its protocol."""
    sockets = psutil.Process(os.getppid()).net_connections("tcp")
    addresses = sorted({each.laddr for each in sockets if each.status == psutil.CONN_LISTEN})
    for scheme in ("http", "grpc"):
        for host, port in addresses:
            # gRPC listens on IPv4 through an IPv6 socket.
            url = local_url(scheme, host.removeprefix("::ffff:"), port)
            if await _is_triton(url):
                return url
    raise ServerError("a model can't reach its own Triton; start Triton with HTTP or gRPC on, and without TLS")


async def _is_triton(url: str) -> bool:
    transport = Transport(Address.parse(url), _PROBE_SECONDS)
    try:
        # The metrics port answers HTTP too, but not with JSON.
        with suppress(SdtritonError, ValueError):
            return "name" in await transport.server_metadata()
        return False
    finally:
        await transport.close()
