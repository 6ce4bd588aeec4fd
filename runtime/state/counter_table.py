"""The tables behind the metrics: counters, and the latest images' timings."""

import json
from collections.abc import Mapping
from typing import Literal, NamedTuple

from .database import Database

SCHEMA = """
CREATE TABLE IF NOT EXISTS counters (pipeline, name, labels, value, PRIMARY KEY (pipeline, name, labels)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS timings (id INTEGER PRIMARY KEY, pipeline, seconds);
"""
_KEPT_TIMINGS = 4096

# Each is published as `sdtriton_<name>_total`. runtime/triton/metrics.py has their labels and meanings.
CounterName = Literal[
    "requests",
    "pictures",
    "key_pictures",
    "key_device_seconds",
    "unet_calls",
    "graph_calls",
    "device_busy_seconds",
    "out_of_memory",
]
# One image's seconds, by stage.
Timings = dict[str, float]


class CounterKey(NamedTuple):
    """Identifies one series of a counter."""

    pipeline: str
    name: CounterName
    # The labels' values.
    labels: tuple[str, ...] = ()


class TimedImage(NamedTuple):
    """One image's timings. The ids rise in the order that the images ended."""

    id: int
    pipeline: str
    timings: Timings


class CounterTable:
    """Each stage adds to these, and the metrics and the load report read them."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, amounts: Mapping[CounterKey, float]) -> None:
        statement = (
            "INSERT INTO counters VALUES (?, ?, ?, ?) "
            "ON CONFLICT (pipeline, name, labels) DO UPDATE SET value = value + excluded.value"
        )
        for key, amount in amounts.items():
            self._database.write(statement, key.pipeline, key.name, json.dumps(key.labels), amount)

    def totals(self) -> dict[CounterKey, float]:
        rows = self._database.read_many(["pipeline", "name", "labels", "value"], "counters")
        return {CounterKey(pipeline, name, tuple(json.loads(labels))): value for pipeline, name, labels, value in rows}

    def add_timings(self, pipeline: str, images: list[Timings]) -> None:
        for timings in images:
            self._database.write("INSERT INTO timings VALUES (NULL, ?, ?)", pipeline, json.dumps(timings))
        if images:
            self._database.write("DELETE FROM timings WHERE id <= (SELECT max(id) FROM timings) - ?", _KEPT_TIMINGS)

    def latest_timings(self, pipeline: str, count: int) -> list[Timings]:
        source = "timings WHERE pipeline = ? ORDER BY id DESC LIMIT ?"
        return [json.loads(text) for (text,) in self._database.read_many(["seconds"], source, pipeline, count)]

    def timings_after(self, last_id: int) -> list[TimedImage]:
        """Every pipeline's timings that were added after the one with this id, oldest first."""
        rows = self._database.read_many(["id", "pipeline", "seconds"], "timings WHERE id > ? ORDER BY id", last_id)
        return [TimedImage(image_id, pipeline, json.loads(text)) for image_id, pipeline, text in rows]
