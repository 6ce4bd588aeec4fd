"""The command line that the supervisor starts `tritonserver` with."""

from pathlib import Path

from ..hardware import gpus
from .installation import Triton
from .ports import TritonPorts

# No request can carry this header, since gRPC allows no line break in one. So these APIs are closed to everyone.
_CLOSED_APIS = "model-repository,shared-memory,logging,trace:closed by ops serve=no\nkey"


def triton_command(
    triton: Triton, run_folder: Path, models: Path, ports: TritonPorts, has_gpu: bool, verbose: bool
) -> list[str]:
    return [
        str(triton.binary),
        f"--model-repository={models}",
        "--disable-auto-complete-config",
        "--model-control-mode=explicit",
        "--load-model=*",
        # Its HTTP server has no limits, and serves any web page. The gateway answers on that port instead.
        "--allow-http=false",
        f"--grpc-restricted-protocol={_CLOSED_APIS}",
        # Otherwise the whole server is "not ready" while a reload's models load. At the start no port is open.
        "--strict-readiness=false",
        f"--backend-directory={triton.backend_directory(run_folder)}",
        f"--backend-config=python,shm-region-prefix-name={run_folder.name}",
        f"--grpc-address={ports.bracketed_host}",
        f"--metrics-address={ports.host}",
        *(f"--{protocol}-port={port}" for protocol, port in ports.by_protocol.items()),
        f"--allow-gpu-metrics={str(has_gpu and not triton.embedded).lower()}",
        # No tensor of Triton's own is on a GPU. A pool there would cost it a CUDA context beside the worker's.
        "--pinned-memory-pool-byte-size=0",
        *(f"--cuda-memory-pool-byte-size={index}:0" for index in range(len(gpus.find_gpus().devices))),
        # Each request that it keeps for reuse holds on to the memory of its input images.
        "--grpc-infer-allocation-pool-size=0",
        "--exit-timeout-secs=5",
        f"--log-info={str(verbose).lower()}",
    ]
