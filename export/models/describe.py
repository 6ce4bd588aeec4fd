"""Makes a pipeline's manifest from its source."""

import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import diffusers
import onnxruntime
from transformers import CLIPTextConfig

from ...pipeline.models.architecture import Architecture, SafetyCheckerConfig
from ...pipeline.models.sd import StableDiffusion
from ...pipeline.models.sdxl import StableDiffusionXl
from ...pipeline.spec.manifest import HOOKS_FILE, TOKENIZER_FILES, HooksRecord, Limits, Manifest, model_name
from ...pipeline.spec.profiles import Profile
from ...pipeline.spec.tile_sizes import tile_step
from ..errors import ExportError
from ..memory.search import default_size
from ..settings import DEFAULT_MAX_BATCH, ExportSettings
from ..sources.adapters.vocabulary import Vocabulary, load_vocabulary
from ..sources.source import Source, read_config
from .defaults import check_defaults, check_prompt_lengths
from .describe_transformer import describe_transformer
from .family import Family, detect_family
from .lora_layout import describe_lora_layout
from .vae import describe_vae

_LIBRARIES = ("sdtriton", "torch", "diffusers", "transformers", "onnxscript")


def describe_pipeline(
    source: Source, name: str, settings: ExportSettings, staging: Path | None = None, is_dry_run: bool = False
) -> Manifest:
    """Returns a manifest made from the configs, which has no graphs and no memory plan yet.

    Given a `staging` folder, it also writes the tokenizers and any hooks there.
    """
    architecture: Architecture
    if source.recipe:
        family, architecture, vocabularies = describe_transformer(source, settings.overrides, not is_dry_run)
    else:
        family = detect_family(source, settings.overrides)
        vocabularies = [load_vocabulary(source, encoder) for encoder in source.text_encoders]
        architecture = _describe_stable_diffusion(source, family, vocabularies)
    if settings.lora_rank:
        architecture = replace(architecture, loras=describe_lora_layout(source, architecture, settings))
    limits, vae = _choose_limits(architecture, settings), source.components["vae"].label
    hooks = None
    if file := settings.hooks:
        hooks = HooksRecord(file.name, file.functions, file.timeout, file.processes)
    manifest = Manifest(
        name=name,
        source=source.label,
        family=family.title,
        vae=vae if vae != source.label else None,
        adapters=_describe_adapters(source, vocabularies[0]),
        target=settings.target.name,
        engine=settings.engine,
        precision=settings.precision,
        architecture=architecture,
        defaults=family.defaults,
        untuned_defaults=family.defaults,
        limits=limits,
        scheduler_class=family.scheduler_class,
        scheduler_config=family.scheduler_config,
        scheduler_corrections=family.scheduler_corrections,
        graphs={},
        hooks=hooks,
        versions={**{library: version(library) for library in _LIBRARIES}, "onnxruntime": onnxruntime.__version__},
    )
    check_defaults(manifest, settings.overrides)
    if staging:
        _write_tokenizers(vocabularies, staging / model_name(name, "prepare"))
        if settings.hooks:
            (staging / model_name(name, "prepare") / HOOKS_FILE).write_bytes(settings.hooks.source)
    return manifest


def check_default_prompts(
    source: Source, name: str, settings: ExportSettings, profiles: dict[str, list[Profile]]
) -> None:
    """Checks that the default prompts are short enough, which on a GPU depends on the memory plan's profiles."""
    if settings.overrides.prompt or settings.overrides.negative_prompt:
        with tempfile.TemporaryDirectory() as folder:
            manifest = describe_pipeline(source, name, settings, Path(folder))
            check_prompt_lengths(replace(manifest, profiles=profiles), Path(folder, model_name(name, "prepare")))


def _write_tokenizers(vocabularies: list[Vocabulary], model_folder: Path) -> None:
    (model_folder / "1").mkdir(parents=True)
    for file, vocabulary in zip(TOKENIZER_FILES[: len(vocabularies)], vocabularies, strict=True):
        (model_folder / file).write_text(vocabulary.tokenizer.backend_tokenizer.to_str(), encoding="utf-8")


def _describe_stable_diffusion(source: Source, family: Family, vocabularies: list[Vocabulary]) -> Architecture:
    """Checks the configs, and reads from them the dimensions that serving needs."""
    if not family.scheduler_class.endswith("Scheduler") or not hasattr(diffusers, family.scheduler_class):
        raise ExportError(f"{source.label} names a scheduler that diffusers doesn't have: {family.scheduler_class!r}")
    text_configs = [CLIPTextConfig.from_dict(source.components[name].config) for name in source.text_encoders]
    if source.clip_skip > (layers := min(text.num_hidden_layers for text in text_configs)):
        raise ExportError(f"The text encoder of {source.label} has {layers} layers; pass a lower --clip-skip")
    unet, vae, tokenizer = source.components["unet"].config, source.components["vae"].config, vocabularies[0].tokenizer
    shared: dict[str, Any] = {
        "native_width": family.native_size[0],
        "native_height": family.native_size[1],
        **describe_vae(vae),
        "feature_channels": unet.get("block_out_channels", [320])[0],
        "text_length": min(tokenizer.model_max_length, text_configs[0].max_position_embeddings),
        "text_widths": [text.hidden_size for text in text_configs],
        "pad_tokens": [vocabulary.tokenizer.pad_token_id for vocabulary in vocabularies],
        "start_token": tokenizer.bos_token_id,
        "end_token": tokenizer.eos_token_id,
        "denoiser_type": family.denoiser_type,
        "clip_skip": source.clip_skip,
        "guidance_width": unet.get("time_cond_proj_dim") or 0,
        "has_controlnet": "controlnet" in source.components,
        "safety_checker": _describe_safety_checker(source),
    }
    if len(text_configs) == 1:
        return StableDiffusion(**shared)
    zeros = bool(source.index.get("force_zeros_for_empty_prompt", True))
    return StableDiffusionXl(**shared, pooled_width=text_configs[1].projection_dim, zeros_for_no_negative=zeros)


def _describe_adapters(source: Source, vocabulary: Vocabulary) -> list[str]:
    """Lists what was added to the model, in words for the user."""
    adapters = [f"LoRA {path.name} at {scale:g}" for path, scale in source.loras]
    adapters += [f"embedding {word}" for word in vocabulary.words]
    if "controlnet" in source.components:
        adapters.append(f"ControlNet {source.components['controlnet'].label}")
    if source.clip_skip > 1:
        adapters.append(f"clip skip {source.clip_skip}")
    return adapters


def _choose_limits(architecture: Architecture, settings: ExportSettings) -> Limits:
    if settings.vae_tile and settings.vae_tile % tile_step(architecture):
        raise ExportError(f"--vae-tile must be a multiple of {tile_step(architecture)} for this model")
    size = settings.max_size or default_size(architecture)
    return Limits(*size, settings.max_batch or DEFAULT_MAX_BATCH, settings.vae_tile, architecture.longest_side)


def _describe_safety_checker(source: Source) -> SafetyCheckerConfig | None:
    if "safety_checker" not in source.components:
        return None
    config = read_config(source.label, source.folder, "feature_extractor/preprocessor_config.json")
    short, crop = _side_of(config["size"]), _side_of(config["crop_size"])
    return SafetyCheckerConfig(short, crop, config["image_mean"], config["image_std"])


def _side_of(size: dict[str, int] | int) -> int:
    """Reads a size in a preprocessor's config. Older configs give a bare number."""
    if isinstance(size, dict):
        return max(size.values())
    return size
