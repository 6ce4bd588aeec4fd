"""The few requests that stand for the user's traffic."""

from pathlib import Path
from typing import NamedTuple

from ...client.encoding import encode_inputs
from ...client.errors import InvalidRequestError
from ...client.fields import Values
from ...ops.options import tell
from ...pipeline.request.params import GenerationParams
from ...pipeline.request.rows import check_row, predict_params
from ...pipeline.spec.manifest import Manifest
from ..workload import spread
from .sampling_settings import Choice

# A deadline would refuse requests that are only being timed.
_IGNORED = (*Choice._fields, "deadline", "priority")


class Sample(NamedTuple):
    label: str
    # With none of the inputs that are tuned.
    values: Values
    params: GenerationParams


def choose_samples(inputs: list[Values], manifest: Manifest, count: int) -> list[Sample]:
    """Evenly spread from the smallest picture to the largest. A lone prompt is drawn with several seeds."""
    if ignored := [name for name in _IGNORED if any(values.get(name) is not None for values in inputs)]:
        tell(f"Warning: the prompt file's {' and '.join(ignored)} play no part in tuning")
    samples, errors = [], []
    for seed, values in enumerate(inputs * -(-min(count, 4) // len(inputs))):
        values = {name: value for name, value in values.items() if value is not None and name not in _IGNORED}
        values = {"seed": seed, **values}
        photo = values.get("init_image")
        label = f"{photo.name}: {values['prompt']}" if isinstance(photo, Path) else values["prompt"]
        try:
            checked = check_row({name: tensor[0, 0] for name, tensor in encode_inputs(values).items()}, manifest)
            samples.append(Sample(label, values, predict_params(checked, manifest)))
        except InvalidRequestError as error:
            errors.append(f"{photo if isinstance(photo, Path) else repr(label[:40])}: {error}")
    if not samples:
        raise InvalidRequestError(errors[0])
    for problem in dict.fromkeys(errors):
        tell(f"Warning: leaving out {problem}")
    return spread(sorted(samples, key=lambda sample: sample.params.area), count)
