"""A finding as sentences, as JSON, and as one HTML page with the pictures side by side."""

import base64
import io
import math
from importlib.resources import files

import jinja2
from PIL import Image

from ...client.fields import DEFAULT_MAX_WAIT
from .formatting import figure
from .quality import compare
from .queueing import MOST_LOAD
from .samples import Sample
from .sampling_settings import Choice
from .schemas import CandidateJson, SearchResultJson
from .search import Finding, Option

_LARGEST_SHOWN = 1024


def to_sentences(finding: Finding, current: Choice) -> list[str]:
    """The first is the answer. `current` has the pipeline's defaults."""
    goal, chosen, run = finding.goal, finding.chosen, finding.confirmation
    wanted = f"{goal.a_minute:g} pictures a minute with a p95 of {goal.p95:g} s"
    if finding.verdict == "holds":
        how = "as it is" if chosen.choice == current else f"at full quality, with {chosen.choice.flags}"
        lines = [f"This device holds {wanted} {how}."]
    elif finding.verdict == "holds with settings":
        lines = [
            f"This device holds {wanted} with {chosen.choice.flags}.",
            f"The cost in quality: {chosen.quality} against the full-quality pictures.",
            f"At full quality {_what_would_hold(finding, finding.full)}.",
        ]
    else:
        lines = [
            f"This device can't hold {wanted} at a PSNR of {finding.min_psnr:g} dB or more.",
            f"At full quality {_what_would_hold(finding, finding.full)}.",
        ]
        if chosen is not finding.full:
            lines.append(f"With {chosen.choice.flags} ({chosen.quality}) {_what_would_hold(finding, chosen)}.")
        if (devices := finding.devices_for(chosen)) and devices > 1:
            lines.append(f"For that many on a cluster: ops deploy kubernetes --replicas {devices}")
    p95 = f"p95 was {figure(run.p95)} s" if run.p95 is not None else "the queue outgrew the device"
    lines += [
        f"In a real run of {run.requests} requests at that rate, {run.in_time:.0%} ended in time, and {p95}.",
        f"Capacity: {figure(chosen.speed.capacity)} pictures a minute predicted, and "
        f"{figure(finding.real_capacity)} in a real run. Traffic should stay under {MOST_LOAD:.0%} of it.",
    ]
    if run.held and finding.verdict == "can't hold":
        lines.append("That run was short: over a longer one, the queue is predicted to grow past the goal.")
    if goal.p95 > DEFAULT_MAX_WAIT / 2 and finding.verdict != "can't hold":
        lines.append(f"Serve it with --max-wait {math.ceil(2 * goal.p95)}, or some of that traffic may be refused.")
    return lines


def to_json(finding: Finding) -> SearchResultJson:
    def describe(option: Option) -> CandidateJson:
        return {
            "settings": option.choice.as_inputs(),
            "psnr": option.quality.psnr,
            "ssim": option.quality.ssim,
            "capacity": option.speed.capacity,
            "devices": finding.devices_for(option),
        }

    return {
        "goal": {"rate": finding.goal.a_minute, "p95": finding.goal.p95, "min_psnr": finding.min_psnr},
        "verdict": finding.verdict,
        "full_quality": describe(finding.full),
        "chosen": describe(finding.chosen),
        "predicted_p95": finding.predicted_p95 if math.isfinite(finding.predicted_p95) else None,
        "real_run": {
            "requests": finding.confirmation.requests,
            "in_time": finding.confirmation.in_time,
            "p95": finding.confirmation.p95,
            "capacity": finding.real_capacity,
        },
    }


def to_html(
    finding: Finding, lines: list[str], sheet: list[tuple[Sample, Image.Image, Image.Image]], title: str
) -> str:
    """`sheet` has each sample with its full-quality picture and the chosen settings'."""
    template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    rows = [
        {"sample": sample, "full": _data_url(full), "tuned": _data_url(tuned), "quality": compare(tuned, full)}
        for sample, full, tuned in sheet
    ]
    tried = sorted(finding.tried.items(), key=lambda item: (-item[1].pictures, -item[1].quality.psnr))
    page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(template)
    return page.render(title=title, lines=lines, finding=finding, rows=rows, tried=tried)


def _what_would_hold(finding: Finding, option: Option) -> str:
    makes = f"it makes {figure(option.speed.capacity)} a minute"
    if devices := finding.devices_for(option):
        return f"{makes}, and {devices} such devices would hold it"
    return f"{makes}, and no number of such devices would do: a picture alone takes {figure(max(option.speed.alone))} s"


def _data_url(picture: Image.Image) -> str:
    shown, file = picture.copy(), io.BytesIO()
    shown.thumbnail((_LARGEST_SHOWN, _LARGEST_SHOWN))
    shown.save(file, "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
