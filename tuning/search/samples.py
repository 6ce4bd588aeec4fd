"""Chooses the few requests that represent the user's traffic during the search."""

import math
from pathlib import Path
from typing import NamedTuple

from ...client.encoding import encode_inputs
from ...client.errors import InvalidRequestError
from ...client.fields import Values
from ...client.reporting import Report
from ...pipeline.request.params import GenerationParams
from ...pipeline.request.rows import check_row, predict_params
from ...pipeline.spec.manifest import Manifest
from ..workload import fallback_prompt, pick_evenly
from .sampling_settings import TUNED_INPUTS

# The search sets the tuned inputs itself. A deadline would get requests rejected that are only being timed.
_IGNORED_INPUTS = (*TUNED_INPUTS, "deadline", "priority")
# A shorter workload is repeated with other seeds, so that quality is not judged on one image.
_MIN_SAMPLES = 4


class Sample(NamedTuple):
    """One of the user's requests, which is generated with each of the settings that are tried."""

    # Names it in messages and in the report.
    label: str
    # Its inputs, without the tuned ones.
    values: Values
    params: GenerationParams


def choose_samples(workload: list[Values], manifest: Manifest, count: int, report: Report) -> list[Sample]:
    """Returns up to `count` samples, evenly spread from the smallest image to the largest.

    Invalid requests are left out with a warning. If all are invalid, it raises InvalidRequestError.
    """
    ignored = [name for name in _IGNORED_INPUTS if any(values.get(name) is not None for values in workload)]
    if ignored:
        report(f"Warning: the prompt file's {' and '.join(ignored)} play no part in tuning")
    workload = [{"prompt": fallback_prompt(manifest.defaults.prompt), **values} for values in workload]
    repeats = math.ceil(min(count, _MIN_SAMPLES) / len(workload))
    samples, problems = [], []
    for seed, values in enumerate(workload * repeats):
        try:
            samples.append(_make_sample(values, seed, manifest))
        except InvalidRequestError as error:
            problems.append(f"{_init_image_path(values) or repr(values['prompt'][:40])}: {error}")
    if not samples:
        raise InvalidRequestError(problems[0])
    for problem in dict.fromkeys(problems):
        report(f"Warning: leaving out {problem}")
    return pick_evenly(sorted(samples, key=lambda sample: sample.params.area), count)


def _make_sample(values: Values, default_seed: int, manifest: Manifest) -> Sample:
    """Checks the request as the server would, and works out its parameters."""
    given = {name: value for name, value in values.items() if value is not None and name not in _IGNORED_INPUTS}
    values = {"seed": default_seed, **given}
    label = values["prompt"]
    if path := _init_image_path(values):
        label = f"{path.name}: {label}"
    checked = check_row({name: tensor[0, 0] for name, tensor in encode_inputs(values).items()}, manifest)
    return Sample(label, values, predict_params(checked, manifest))


def _init_image_path(values: Values) -> Path | None:
    """Returns None if there is no init image, or if it is a data URL."""
    init_image = values.get("init_image")
    return init_image if isinstance(init_image, Path) else None
