"""Runs a whole load test: one run of perf_analyzer for each level of load."""

import json
import shlex
import time
from pathlib import Path

from ...client import AccessDeniedError, Client, InvalidRequestError
from ...client.address import Address
from ...client.errors import without_row
from ...client.fields import Values
from ...client.files.output_files import check_writable, write_over
from ...client.reporting import Report
from ..workload import fallback_prompt
from .input_data import to_input_data, with_blank_images
from .levels import Level, LevelRejectedError, measure, perf_analyzer_arguments
from .perf_analyzer import PerfAnalyzer
from .schemas import LevelJson, LoadTestJson, MeasurementJson
from .unnamed_files import unnamed_file


class LoadTest:
    """A load test of one pipeline. Creating it checks the URL and encodes the workload, and sends nothing."""

    def __init__(self, url: str, name: str, workload: list[Values], folder: Path, report: Report) -> None:
        self._url = url
        self._address = Address.parse(url)
        self._name = name
        self._workload = workload
        self._input_data = to_input_data(workload)
        self._saved_input_file = folder / "input.json"
        self._report = report

    def needs_key(self) -> bool:
        """Asks the server whether it requires an API key.

        Pass a key only if it does: perf_analyzer takes it on its command line, which other users of this machine see.
        """
        try:
            with Client(self._url) as client:
                client.status()
        except AccessDeniedError:
            return True
        return False

    def run(
        self, binary: PerfAnalyzer, levels: list[Level], request_count: int | None, api_key: str | None
    ) -> LoadTestJson:
        """Measures each level in turn. Without a `request_count`, each takes about 20 seconds."""
        results = []
        with Client(self._url, self._name, api_key=api_key) as client, unnamed_file() as input_file:
            if "prompt" not in self._workload[0]:
                self._add_prompt(client)
            idle_latency = self._time_one_request(client)
            self._write_inputs(input_file)
            for level in levels:
                count = request_count or level.default_request_count(idle_latency)
                result = self._run_level(binary, level, count, input_file, api_key)
                results.append(result)
                if result["refused"]:
                    self._wait_until_idle(client)
        return {
            "url": self._url,
            "name": self._name,
            "perf_analyzer": binary.version,
            "inputs": len(self._workload),
            "levels": results,
        }

    def _add_prompt(self, client: Client) -> None:
        # A pipeline that the server lacks is reported by the first request.
        defaults = client.status()["pipelines"].get(self._name, {}).get("defaults", {})
        prompt = fallback_prompt(defaults.get("prompt"))
        self._workload = [{**values, "prompt": prompt} for values in self._workload]
        for row in self._input_data["data"]:
            row["prompt"] = [prompt]

    def _time_one_request(self, client: Client) -> float:
        """Returns the server's seconds for the first request. This also shows a wrong input before the test starts."""
        self._report("Trying one request")
        try:
            result = client.generate(**self._workload[0])
        except InvalidRequestError as error:
            raise InvalidRequestError(without_row(error)) from error
        return sum(result.info["timings"].values())

    def _write_inputs(self, input_file: Path) -> None:
        check_writable(self._saved_input_file.parent, is_folder=True)
        input_file.write_text(json.dumps(self._input_data))
        # Results get passed around, so the copy that is saved with them has none of the user's photos.
        write_over(self._saved_input_file, json.dumps(with_blank_images(self._input_data)).encode())

    def _run_level(
        self, binary: PerfAnalyzer, level: Level, count: int, input_file: Path, api_key: str | None
    ) -> LevelJson:
        self._report(f"{level.label}: {count} requests")
        arguments = perf_analyzer_arguments(self._address, self._name, input_file, level, count)
        if api_key:
            arguments += ["-H", f"Authorization: Bearer {api_key}"]
        measurement: MeasurementJson = {}
        rejection = None
        try:
            measurement = measure(binary, arguments, level)
        except LevelRejectedError as error:
            rejection = str(error)
        to_repeat = perf_analyzer_arguments(self._address, self._name, self._saved_input_file, level, count)
        return {
            "level": level.label,
            "concurrency": level.concurrency or None,
            "rate_a_minute": level.rate or None,
            "refused": rejection,
            **measurement,
            "command": shlex.join(["perf_analyzer", *to_repeat]),
        }

    def _wait_until_idle(self, client: Client) -> None:
        """Waits for the requests that perf_analyzer left in the queue when it stopped.

        Other users' traffic may never end, so it waits for no longer than the server's --max-wait.
        """
        start = time.monotonic()
        while True:
            load = client.status()["pipelines"][self._name]["load"]
            if not load["queued"] or time.monotonic() > start + load["max_wait"]:
                return
            time.sleep(0.2)
