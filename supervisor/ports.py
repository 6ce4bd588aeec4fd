"""Checks that the server's ports are free before anything slow starts."""

import errno
import socket
from contextlib import ExitStack
from dataclasses import dataclass

from ..client.address import local_url
from ..client.errors import SdtritonError


@dataclass(frozen=True)
class TritonPorts:
    """Where Triton listens."""

    host: str
    # The keys are `grpc` and `metrics`.
    by_protocol: dict[str, int]

    @property
    def bracketed_host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host

    def url(self, protocol: str) -> str:
        return local_url("grpc" if protocol == "grpc" else "http", self.host, self.by_protocol[protocol])


def claim_ports(host: str, wanted: dict[str, int]) -> dict[str, int]:
    """Checks that each port is free, and picks one for each 0. The keys are the protocols."""
    ports = {}
    with ExitStack() as listeners:
        for protocol, port in wanted.items():
            listener = listeners.enter_context(listen(host, port, "--triton-host", f"--{protocol}-port"))
            ports[protocol] = listener.getsockname()[1]
    return ports


def listen(host: str, port: int, host_flag: str, port_flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SdtritonError(
                f"Port {port} on {host} is in use; stop what holds it, or pass another {port_flag}"
            ) from error
        raise SdtritonError(f"Can't listen on {host}:{port} ({error}); check {host_flag} and {port_flag}") from error
