"""Presents a search's result as sentences, as JSON, and as an HTML page with the images side by side."""

import base64
import io
import math
from importlib.resources import files

import jinja2
from PIL import Image

from ...client.fields import DEFAULT_MAX_WAIT
from .formatting import format_number
from .quality import compare
from .queueing import MAX_UTILISATION
from .results import Candidate, ImagePair, SearchResult
from .sampling_settings import SamplingSettings
from .schemas import CandidateJson, SearchResultJson

_MAX_SHOWN_SIDE = 1024


def to_sentences(result: SearchResult, current_defaults: SamplingSettings) -> list[str]:
    """Summarises the result for people. The first sentence is the answer."""
    return [*_describe_verdict(result, current_defaults), *_describe_trials(result), *_describe_caveats(result)]


def to_json(result: SearchResult) -> SearchResultJson:
    predicted_p95 = result.predicted_p95
    return {
        "goal": {"rate": result.goal.rate, "p95": result.goal.p95, "min_psnr": result.min_psnr},
        "verdict": result.verdict,
        "full_quality": _candidate_to_json(result, result.full_quality),
        "chosen": _candidate_to_json(result, result.chosen),
        "predicted_p95": predicted_p95 if math.isfinite(predicted_p95) else None,
        "real_run": {
            "requests": result.traffic_trial.requests,
            "in_time": result.traffic_trial.share_in_time,
            "p95": result.traffic_trial.p95,
            "capacity": result.confirmed_capacity,
        },
    }


def to_html(result: SearchResult, summary: list[str], image_pairs: list[ImagePair], title: str) -> str:
    """Renders a self-contained page with the summary, the images, and a table of all the settings that were tried."""
    figures = [
        {
            "sample": pair.sample,
            "full_quality_url": _data_url(pair.full_quality),
            "tuned_url": _data_url(pair.tuned),
            "quality": compare(pair.tuned, pair.full_quality),
        }
        for pair in image_pairs
    ]
    scores = sorted(result.scores.items(), key=lambda item: (item[1].sample_count, item[1].quality.psnr), reverse=True)
    source = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    return template.render(title=title, summary=summary, result=result, figures=figures, scores=scores)


def _describe_verdict(result: SearchResult, current_defaults: SamplingSettings) -> list[str]:
    chosen = result.chosen
    flags = chosen.settings.as_flags()
    traffic = f"{result.goal.rate:g} pictures a minute with a p95 of {result.goal.p95:g} s"
    if result.verdict == "holds":
        if chosen.settings == current_defaults:
            return [f"This device holds {traffic} as it is."]
        return [f"This device holds {traffic} at full quality, with {flags}."]

    at_full_quality = f"At full quality {_describe_devices_needed(result, result.full_quality)}."
    if result.verdict == "holds with settings":
        return [
            f"This device holds {traffic} with {flags}.",
            f"The cost in quality: {chosen.quality} against the full-quality pictures.",
            at_full_quality,
        ]

    lines = [f"This device can't hold {traffic} at a PSNR of {result.min_psnr:g} dB or more.", at_full_quality]
    if chosen is not result.full_quality:
        lines.append(f"With {flags} ({chosen.quality}) {_describe_devices_needed(result, chosen)}.")
    if devices := result.devices_for(chosen):
        lines.append(f"For that many on a cluster: ops deploy kubernetes --replicas {devices}")
    return lines


def _describe_devices_needed(result: SearchResult, candidate: Candidate) -> str:
    throughput = f"it makes {format_number(candidate.performance.capacity)} a minute"
    if devices := result.devices_for(candidate):
        return f"{throughput}, and {devices} such devices would hold it"
    slowest = format_number(max(candidate.performance.idle_latencies))
    return f"{throughput}, and no number of such devices would do: a picture alone takes {slowest} s"


def _describe_trials(result: SearchResult) -> list[str]:
    trial = result.traffic_trial
    latency = "the queue outgrew the device"
    if trial.p95 is not None:
        latency = f"p95 was {format_number(trial.p95)} s"
    predicted = format_number(result.chosen.performance.capacity)
    confirmed = format_number(result.confirmed_capacity)
    return [
        f"In a real run of {trial.requests} requests at that rate, {trial.share_in_time:.0%} ended in time, "
        f"and {latency}.",
        f"Capacity: {predicted} pictures a minute predicted, and {confirmed} in a real run. "
        f"Traffic should stay under {MAX_UTILISATION:.0%} of it.",
    ]


def _describe_caveats(result: SearchResult) -> list[str]:
    if not result.meets_goal and result.traffic_trial.met_goal:
        return ["That run was short: over a longer one, the queue is predicted to grow past the goal."]
    if result.meets_goal and result.goal.p95 > DEFAULT_MAX_WAIT / 2:
        return [f"Serve it with --max-wait {math.ceil(2 * result.goal.p95)}, or some of that traffic may be refused."]
    return []


def _candidate_to_json(result: SearchResult, candidate: Candidate) -> CandidateJson:
    return {
        "settings": candidate.settings.as_inputs(),
        "psnr": candidate.quality.psnr,
        "ssim": candidate.quality.ssim,
        "capacity": candidate.performance.capacity,
        "devices": result.devices_for(candidate),
    }


def _data_url(image: Image.Image) -> str:
    thumbnail = image.copy()
    thumbnail.thumbnail((_MAX_SHOWN_SIDE, _MAX_SHOWN_SIDE))
    file = io.BytesIO()
    thumbnail.save(file, "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
