import json
import sys
from pathlib import Path

from support.programs import run


def test_schemathesis_finds_no_server_error(server, api, tmp_path):
    """Valid requests are drawn for real, so a hook keeps them short."""
    (tmp_path / "hooks.py").write_text(
        "import schemathesis\n"
        "@schemathesis.hook\n"
        "def before_call(context, case, options):\n"
        "    if isinstance(case.body, dict) and (steps := case.body.get('steps')) in (None, '', *range(3, 501)):\n"
        "        case.body['steps'] = 2\n"
    )
    # With some seeds Schemathesis 4.32 fails in its own code, on a file in an invalid body: "Unsupported type".
    flags = ("--checks", "not_a_server_error,response_schema_conformance", "--seed", 2, "--max-examples", 25)
    environment = {"SCHEMATHESIS_HOOKS": "hooks", "PYTHONPATH": str(tmp_path)}
    command = (Path(sys.executable).with_name("schemathesis"), "run", f"{server.gateway}/openapi.json")
    report = run(*command, *flags, "--phases", "examples,fuzzing", cwd=tmp_path, env=environment)
    operations = sum(map(len, api.get("/openapi.json").json()["paths"].values()))
    assert f"Tested: {operations}" in report, report


def test_the_spec_has_every_input(api):
    spec = api.get("/openapi.json").json()
    for route in ("generations", "edits"):
        for form in spec["paths"][f"/v1/images/{route}"]["post"]["requestBody"]["content"].values():
            assert {"prompt", "n", "size", "seed", "cache_interval"} <= form["schema"]["properties"].keys()
    assert '"422"' not in json.dumps(spec)
