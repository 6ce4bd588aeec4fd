from typing import Any

from redraw import Redrawer


class Handler:
    def initialize(self, context: Any) -> None:
        self._redrawer = Redrawer()

    def handle(self, requests: list[dict[str, Any]], context: Any) -> list[str]:
        return self._redrawer.redraw([request["body"] for request in requests])
