"""`ops doctor`: checks this machine's hardware and software."""

import json
from pathlib import Path

import click

from ..deployment.doctor.check_result import CheckResult
from ..deployment.doctor.schemas import DoctorJson
from ..deployment.requirements import require_linux
from .options import json_option


@click.command()
@click.option(
    "--repository",
    type=click.Path(file_okay=False, path_type=Path),
    help="A repository that should run here. By default `models`, if that exists.",
)
@json_option
def doctor(repository: Path | None, as_json: bool) -> None:
    """Check this machine, and say how to fix each problem."""
    require_linux()
    from ..deployment.doctor.checks import run_checks

    if repository is None and Path("models").is_dir():
        repository = Path("models")
    results = list(run_checks(repository))
    problems = [result.subject for result in results if result.status == "problem"]
    if as_json:
        click.echo(json.dumps(DoctorJson(ok=not problems, checks=[result.to_json() for result in results]), indent=2))
    else:
        _print_table(results)
    if problems:
        raise click.ClickException(f"Something is wrong with: {', '.join(problems)}. The report has the cures")


def _print_table(results: list[CheckResult]) -> None:
    subject_width = max(len(result.subject) for result in results)
    for result in results:
        first_columns = f"{result.status:<9}{result.subject:<{subject_width}}  "
        click.echo(first_columns + result.found)
        if result.fix:
            click.echo(" " * len(first_columns) + f"Cure: {result.fix}")
