"""Checks the defaults that export's flags set. A wrong one would fail every request that relies on it."""

from pathlib import Path

from ...client.errors import InvalidRequestError
from ...pipeline.request.rows import resolve_prompts
from ...pipeline.request.task_rules import check_scheduler, supported_inputs
from ...pipeline.sampling.schedulers import max_steps
from ...pipeline.spec.manifest import Manifest
from ...pipeline.text.prompts import PromptTokenizer, check_prompt
from ..errors import ExportError
from ..settings import ModelOverrides


def check_defaults(manifest: Manifest, overrides: ModelOverrides) -> None:
    defaults, supported = manifest.defaults, supported_inputs(manifest)
    if (step_limit := max_steps(defaults.scheduler, manifest)) and defaults.steps > step_limit:
        raise ExportError(f"The scheduler takes at most {step_limit} steps, not {defaults.steps}; pass a lower --steps")
    if overrides.strength is not None and "strength" not in supported:
        raise ExportError(f"--strength has no effect on {manifest.family}; leave it out")
    if overrides.hires and "hires" not in supported:
        raise ExportError(f"--hires has no effect on {manifest.family}, which always starts from a photo; leave it out")
    if overrides.negative_prompt and "negative_prompt" not in supported:
        raise ExportError("--negative-prompt has no effect on a model that has its guidance built in; leave it out")
    if (overrides.guidance_scale or 0) > 1 and "guidance_scale" not in supported:
        raise ExportError(f"--guidance-scale has no effect on {manifest.family}; leave it out")
    try:
        check_scheduler(defaults.scheduler, manifest)
        for flag, text in _prompts_by_flag(manifest).items():
            check_prompt(flag, text, "plain")
    except InvalidRequestError as error:
        raise ExportError(str(error)) from None


def check_prompt_lengths(manifest: Manifest, prepare_folder: Path) -> None:
    """Tokenises the default prompts, with the tokenizers that have been written to that model's folder."""
    try:
        PromptTokenizer(prepare_folder, manifest).tokenize(_prompts_by_flag(manifest))
    except InvalidRequestError as error:
        raise ExportError(str(error)) from None


def _prompts_by_flag(manifest: Manifest) -> dict[str, str]:
    return {f"--{name.replace('_', '-')}": text for name, text in resolve_prompts({}, manifest.defaults).items()}
