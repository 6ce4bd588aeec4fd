"""`ops doctor`."""

import json
from pathlib import Path

import click

from ..deployment.doctor.schemas import CheckJson, DoctorJson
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
    """Check this machine, and name the cure for each problem."""
    require_linux()
    from ..deployment.doctor.checks import examine

    if repository is None and Path("models").is_dir():
        repository = Path("models")
    findings = list(examine(repository))
    problems = [finding.subject for finding in findings if finding.status == "problem"]
    if as_json:
        checks = [
            CheckJson(subject=each.subject, status=each.status, found=each.found, cure=each.cure) for each in findings
        ]
        click.echo(json.dumps(DoctorJson(ok=not problems, checks=checks), indent=2))
    else:
        width = max(len(finding.subject) for finding in findings)
        for finding in findings:
            click.echo(f"{finding.status:<9}{finding.subject:<{width}}  {finding.found}")
            if finding.cure:
                click.echo(f"{'':<{width + 11}}Cure: {finding.cure}")
    if problems:
        raise click.ClickException(f"Something is wrong with: {', '.join(problems)}. The report has the cures")
