import os
from typing import Any

import bentoml
from redraw import Redrawer

_BATCH = int(os.environ["PEER_BATCH"])
_SECONDS = int(os.environ["PEER_TIMEOUT"])


@bentoml.service(
    workers=int(os.environ["PEER_WORKERS"]), traffic={"timeout": _SECONDS}, logging={"access": {"enabled": False}}
)
class Service:
    def __init__(self) -> None:
        self._redrawer = Redrawer()

    @bentoml.api(batchable=_BATCH > 1, max_batch_size=max(2, _BATCH), max_latency_ms=1000 * _SECONDS)
    def redraw(self, requests: list[dict[str, Any]]) -> list[str]:
        return self._redrawer.redraw(requests)
