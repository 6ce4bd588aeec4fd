"""The alert rules and the dashboard, in a real Prometheus."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

import yaml

from support.load import open_url, wait_until
from support.programs import daemon, free_ports, need, run

FILES = Path(__file__).parents[2] / "ops/deploy/monitoring"
RULES = yaml.safe_load((FILES / "alerts.yml").read_text())["groups"][0]["rules"]
CALM = {
    "up": "1x40",
    "sdtriton_backlog_seconds": "9x40",
    "sdtriton_queued_requests": "3x40",
    "sdtriton_unet_calls_total": "0+300x40",
    "sdtriton_restarts_total": "2x40",
    "sdtriton_out_of_memory_total": "1x40",
    "done": "0+100x40",
    "refused": "0+1x40",
    "failed": "0+1x40",
}
TROUBLES = {
    "SdtritonDown": {"up": "1x20 0x20"},
    "SdtritonRefusing": {"refused": "0+50x40"},
    "SdtritonFailing": {"failed": "0+9x40"},
    "SdtritonStuck": {"sdtriton_unet_calls_total": "70x40"},
    "SdtritonRestarting": {"sdtriton_restarts_total": "0x30 _x2 1x8"},
    "SdtritonOutOfMemory": {"sdtriton_out_of_memory_total": "0x35 1x5"},
}


def test_promtool_accepts_the_rules_and_each_fires_for_its_own_trouble_alone(tmp_path):
    def series(name):
        outcome = "" if name.startswith(("up", "sdtriton")) else f',outcome="{name}"'
        return f'{"sdtriton_requests_total" if outcome else name}{{job="sdtriton",instance="a"{outcome}}}'

    def case(changes, firing):
        samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        question = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": series(name), "values": values} for name, values in (CALM | changes).items()],
            "promql_expr_test": [{"expr": question, "eval_time": "40m", "exp_samples": samples}],
        }

    need("promtool")
    assert f"{len(TROUBLES)} rules found" in run("promtool", "check", "config", FILES / "prometheus.yml")
    cases = [case({}, []), *(case(changes, [name]) for name, changes in TROUBLES.items())]
    (tmp_path / "cases.yml").write_text(json.dumps({"rule_files": [str(FILES / "alerts.yml")], "tests": cases}))
    run("promtool", "test", "rules", tmp_path / "cases.yml")


def test_every_query_of_the_dashboard_has_data_under_load(server, client, tmp_path):
    need("prometheus")
    shutil.copytree(FILES, tmp_path, dirs_exist_ok=True)
    config = (FILES / "prometheus.yml").read_text().replace("sdtriton:8002", server.address("Metrics"))
    (tmp_path / "prometheus.yml").write_text(config.replace("scrape_interval: 5s", "scrape_interval: 500ms"))
    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    [port] = free_ports(1)

    def values_of(query):
        with (
            suppress(OSError),
            open_url(f"http://127.0.0.1:{port}/api/v1/query?{urlencode({'query': query})}") as answer,
        ):
            return [each["value"][1] for each in json.load(answer)["data"]["result"] if each["value"][1] != "NaN"]

    def is_every_one_answered():
        client.generate("a circle", steps=20)
        return values_of("up") and all(map(values_of, queries))

    flags = ("--config.file=prometheus.yml", "--storage.tsdb.path=data")
    with daemon(tmp_path, "prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"):
        wait_until(is_every_one_answered, 60)
        assert len(queries) > 10 and max(map(float, values_of(queries[0]))) > 0
        assert not any(values_of(rule["expr"]) for rule in RULES if rule["alert"] in ("SdtritonDown", "SdtritonStuck"))
