"""Turns the user's own prompts and photos into the requests that `ops bench` and `ops tune` send."""

from pathlib import Path
from typing import TypeVar

from webencodings import Encoding

from ..client.fields import Values
from ..client.files.photo_folder import list_photos
from ..client.files.prompts import read_prompts
from ..client.reporting import Report

T = TypeVar("T")

# perf_analyzer holds all inputs in memory, and copies each request's inputs into the results that it exports.
MAX_INPUTS = 200
_SAMPLE_PROMPT = "a red circle on a blue background"


def build_workload(
    prompt: str | None,
    prompt_file: Path | None,
    encoding: Encoding | None,
    photo_folder: Path | None,
    shared_inputs: Values,
    report: Report,
) -> list[Values]:
    """Returns the inputs of each request. Prompts are paired with photos in order, and the shorter list repeats.

    If the user gave no prompt, they have none, and need `fallback_prompt`.
    """
    prompt_inputs = _read_prompt_inputs(prompt, prompt_file, encoding, report)
    image_inputs: list[Values] = [{}]
    if photo_folder:
        image_inputs = [{"init_image": path} for path in list_photos(photo_folder)]
    if max(len(prompt_inputs), len(image_inputs)) > MAX_INPUTS:
        report(f"Using {MAX_INPUTS} of the inputs, evenly spread")
    prompt_inputs = pick_evenly(prompt_inputs, MAX_INPUTS)
    image_inputs = pick_evenly(image_inputs, MAX_INPUTS)

    workload = []
    for index in range(max(len(prompt_inputs), len(image_inputs))):
        values = shared_inputs | image_inputs[index % len(image_inputs)] | prompt_inputs[index % len(prompt_inputs)]
        # A request is sent many times at once, so it can't have a job id. perf_analyzer can't export raw bytes.
        workload.append(values | {"job_id": None, "output_encoding": None})
    return workload


def fallback_prompt(default_prompt: str | None) -> str:
    """Returns the prompt to send if the user gave none: the pipeline's default, if it has one."""
    if default_prompt is None:
        return _SAMPLE_PROMPT
    return default_prompt


def pick_evenly(items: list[T], max_count: int) -> list[T]:
    """Splits the list into at most `max_count` equal parts, and returns the middle item of each."""
    count = min(len(items), max_count)
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def _read_prompt_inputs(
    prompt: str | None, prompt_file: Path | None, encoding: Encoding | None, report: Report
) -> list[Values]:
    if prompt_file:
        entries = read_prompts(prompt_file, lambda warning: report(f"Warning: {warning}"), encoding)
        return [entry.values for entry in entries]
    if prompt is None:
        return [{}]
    return [{"prompt": prompt}]
