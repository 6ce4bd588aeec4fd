import errno
import socket
from contextlib import ExitStack
from dataclasses import dataclass

from ...client.errors import SdtritonError
from ...client.transport import local_url


@dataclass(frozen=True)
class Listener:
    """Where Triton listens."""

    host: str
    # By protocol.
    ports: dict[str, int]

    @property
    def bracketed_host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host

    def url(self, protocol: str) -> str:
        return local_url("grpc" if protocol == "grpc" else "http", self.host, self.ports[protocol])


def claim_ports(host: str, wanted: dict[str, int]) -> dict[str, int]:
    """Checks that each port is free, and picks one for each 0. The keys are the protocols."""
    ports = {}
    with ExitStack() as listeners:
        for protocol, port in wanted.items():
            try:
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                listener = listeners.enter_context(socket.create_server((host, port), family=family))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    message = f"Port {port} on {host} is in use; stop what holds it, or pass another --{protocol}-port"
                else:
                    message = f"Can't listen on {host}:{port} ({error}); check --triton-host and --{protocol}-port"
                raise SdtritonError(message) from error
            ports[protocol] = listener.getsockname()[1]
    return ports
