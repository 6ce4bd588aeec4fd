import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib

from support.programs import need

ROOT = Path(__file__).parents[2]
# What each folder may import.
_BASE = {"client", "hardware", "pipeline", "model_repository"}
IMPORTS = {
    "client": set(),
    "hardware": {"client"},
    "gateway": {"client"},
    "pipeline": {"client", "hardware"},
    "model_repository": {"client", "pipeline"},
    "export": _BASE,
    "runtime": _BASE,
    "supervisor": {*_BASE, "runtime"},
    "tuning": {*_BASE, "runtime", "supervisor"},
    "deployment": {*_BASE, "runtime", "supervisor"},
    "ops": {*_BASE, "export", "runtime", "supervisor", "gateway", "tuning", "deployment"},
}


def test_the_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/reference.py"))
    text = script["REFERENCE"].read_text("utf-8")
    assert "| `guidance_scale` | FP32 |" in text
    assert script["refresh"](text) == text, "run `make docs`"


def test_every_link_in_the_docs_leads_somewhere():
    pages = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, *found) for page in pages for found in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text())]
    assert len(links) > len(pages)
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), (page.name, path)
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (page.name, anchor)


def test_imports_point_one_way():
    for layer, allowed in IMPORTS.items():
        for path in (ROOT / layer).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                if isinstance(node, ast.ImportFrom) and node.level == len(path.relative_to(ROOT).parts):
                    assert node.module.partition(".")[0] in allowed, path


def test_only_ops_has_commands():
    for layer in IMPORTS.keys() - {"ops"}:
        for path in (ROOT / layer).rglob("*.py"):
            assert not re.search(r"^ *(import|from) click", path.read_text("utf-8"), re.MULTILINE), path


def test_every_package_is_installed_and_none_is_crowded():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]["packages"]
    folders = [path.parent for layer in IMPORTS for path in (ROOT / layer).rglob("__init__.py")]
    assert set(packages) == {".".join(("sdtriton", *folder.relative_to(ROOT).parts)) for folder in folders}
    assert not [folder for folder in folders if len(list(folder.glob("*.py"))) > 20]


def test_the_files_that_the_maintainers_guides_name_exist():
    text = (ROOT / "CONTRIBUTING.md").read_text("utf-8") + (ROOT / "docs/architecture.md").read_text("utf-8")
    named = re.findall(rf"`((?:{'|'.join(IMPORTS)}|tests|benchmarks)/[\w./]*)`", text)
    assert len(named) > 50 and not [path for path in named if not (ROOT / path).exists()]


def test_in_ci_a_missing_program_fails_unless_the_registry_lacks_it(monkeypatch, tmp_path):
    (tmp_path / "unavailable.txt").write_text("unpackaged-program\n")
    monkeypatch.setenv("SDTRITON_UNAVAILABLE_PROGRAMS", str(tmp_path / "unavailable.txt"))
    for in_ci, program, outcome in (
        ("1", "missing-program", pytest.fail.Exception),
        ("1", "unpackaged-program", pytest.skip.Exception),
        ("", "missing-program", pytest.skip.Exception),
    ):
        monkeypatch.setenv("SDTRITON_REQUIRE_PROGRAMS", in_ci)
        with pytest.raises(BaseException, match="not installed") as raised:
            need("sh", program)
        assert raised.type is outcome


def test_the_cuda_extra_is_the_server_extra_for_a_gpu():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    differing = {re.match(r"[\w-]+", line)[0] for line in set(extras["server"]) ^ set(extras["cuda"])}
    assert differing == {"onnxruntime", "onnxruntime-gpu", "tensorrt"}


def test_only_the_triton_folder_imports_triton():
    for path in (*(ROOT / "pipeline").rglob("*.py"), *(ROOT / "runtime").rglob("*.py")):
        if path.parent != ROOT / "runtime/triton":
            assert not re.search(r"^ *(import|from) triton", path.read_text("utf-8"), re.MULTILINE), path


def test_only_the_models_folder_names_an_architecture():
    for path in (*(ROOT / "pipeline").rglob("*.py"), *(ROOT / "runtime").rglob("*.py")):
        if path.parent != ROOT / "pipeline/models":
            assert not re.search(r'models\.sd|"unet(_cached|_control)?"', path.read_text("utf-8")), path


def test_the_scheduling_rules_need_neither_torch_nor_triton():
    modules = [f"sdtriton.runtime.scheduling.{path.stem}" for path in (ROOT / "runtime/scheduling").glob("[!_]*.py")]
    # Nor does all that `prepare` and `finish` use, which keeps those processes small.
    modules += ["sdtriton.runtime.state.device_queue", "sdtriton.runtime.state.cost_estimates"]
    modules += ["sdtriton.pipeline.request.rows", "sdtriton.pipeline.images.safety_checker"]
    code = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert modules[0] in loaded and not {"torch", "triton_python_backend_utils"} & set(loaded)
