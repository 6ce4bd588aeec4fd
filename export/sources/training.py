"""Finds how a single-file checkpoint was trained to denoise: what its UNet predicts, and its noise schedule.

The weights have the same shapes either way, so this looks for marker tensors, the header and a config beside the file.
"""

import re
from pathlib import Path

import yaml

from ..errors import ExportError, unsupported_model_error
from .source import Config
from .weight_files import Shapes, read_metadata

EPSILON, V_PREDICTION = "epsilon", "v_prediction"
PREDICTION_FIX = f"run `ops export` with --prediction-type {EPSILON} or --prediction-type {V_PREDICTION}"
_PREDICTIONS = {
    **dict.fromkeys(("epsilon", "eps"), EPSILON),
    **dict.fromkeys(("v", "v_prediction", "v-prediction"), V_PREDICTION),
    **dict.fromkeys(("sample", "x0"), "sample"),
}
# kohya's and OneTrainer's key, and ComfyUI's.
_HEADER_KEYS = ("modelspec.prediction_type", "modelspec.predict_key")
_ARCHITECTURES = {"stable-diffusion-v2-512": EPSILON, "stable-diffusion-v2-768-v": V_PREDICTION}
# Stability's own files of SD 2, which have no header to say it.
_OFFICIAL_FILES = {
    r"v2-1_512-(non)?ema-pruned|512-base-ema|sd_turbo": EPSILON,
    r"v2-1_768-(non)?ema-pruned|768-v-ema": V_PREDICTION,
}


def stated_prediction(path: Path, shapes: Shapes) -> str | None:
    """Returns what the UNet predicts, if the file or the config beside it says."""
    # This empty tensor is there only to say so. It counts first, since a merge may carry over a parent's header.
    if "v_pred" in shapes:
        return V_PREDICTION
    stated = _in_header(read_metadata(path)) | _in_config_beside(path)
    for place, value in stated.items():
        if value not in _PREDICTIONS:
            raise unsupported_model_error(path.name, f"its {place} is {value}")
    predictions = {_PREDICTIONS[value] for value in stated.values()}
    if len(predictions) > 1:
        claims = " and ".join(f"{place} says {value}" for place, value in stated.items())
        raise ExportError(f"For {path.name}, {claims}; {PREDICTION_FIX}")
    if predictions:
        return predictions.pop()
    return next((kind for name, kind in _OFFICIAL_FILES.items() if re.fullmatch(name, path.stem)), None)


def noise_schedule(path: Path, shapes: Shapes) -> Config:
    """Returns the scheduler settings for a model that was trained to start from pure noise (zero terminal SNR)."""
    if "ztsnr" in shapes or read_metadata(path).get("ss_zero_terminal_snr", "").lower() == "true":
        return {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    return {}


def _in_header(header: dict[str, str]) -> dict[str, str]:
    """Returns what the header says of the prediction type, by the key that says it."""
    stated = {key: header[key].strip().lower() for key in _HEADER_KEYS if header.get(key)}
    if value := {"true": V_PREDICTION, "false": EPSILON}.get(header.get("ss_v_parameterization", "").lower()):
        stated["ss_v_parameterization"] = value
    if not stated and (value := _ARCHITECTURES.get(header.get("modelspec.architecture", ""))):
        stated["modelspec.architecture"] = value
    return stated


def _in_config_beside(path: Path) -> dict[str, str]:
    """Returns the prediction type in the trainer's YAML config, by that file's name.

    Model sites hand the config out under the checkpoint's own name.
    """
    file = path.with_suffix(".yaml")
    if not file.is_file():
        return {}
    try:
        config = yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise ExportError(f"{file.name}, beside {path.name}, can't be read; mend it, or {PREDICTION_FIX}") from error
    try:
        params = config["model"]["params"]
        # SDXL's configs name a class for it.
        if "denoiser_config" in params:
            scaling = params["denoiser_config"]["params"]["scaling_config"]["target"]
            return {file.name: scaling.rpartition(".")[2].removesuffix("Scaling").lower()}
        return {file.name: str(params.get("parameterization", "eps"))}
    except (KeyError, TypeError, AttributeError):
        # Some other program's notes on the model.
        return {}
