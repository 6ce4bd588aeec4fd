"""Describes a diffusion transformer from its configs and tokenizers, with the help of its recipe."""

from typing import Any

import transformers

from ...pipeline.models.architecture import PLAIN
from ...pipeline.models.transformer import DiffusionTransformer
from ...pipeline.sampling.schedulers import FLOW_MATCH_EULER
from ...pipeline.text.prompt_format import PromptFormat
from ..architectures.recipe import TransformerRecipe
from ..errors import ExportError, unsupported_model_error
from ..settings import ModelOverrides
from ..sources.adapters.vocabulary import Vocabulary, tokenizer_folder
from ..sources.source import Source
from ..sources.transformer_loading import empty_component_of
from .family import Family, with_overrides
from .vae import describe_vae

# The side of the latents that diffusers' pipelines draw by default, where a config has no `sample_size`.
_USUAL_SAMPLE_SIZE = 128
# It stands for the prompt while a chat template is filled in.
_PLACEHOLDER = "\0"


def describe_transformer(
    source: Source, overrides: ModelOverrides, needs_vocabularies: bool
) -> tuple[Family, DiffusionTransformer, list[Vocabulary]]:
    """A dry run needs no vocabularies, since the memory depends only on the prompts' lengths."""
    recipe, vae = source.recipe, source.components["vae"].config
    assert recipe
    if overrides.distilled not in (None, "turbo", "no"):
        raise ExportError(f"--distilled {overrides.distilled} is for SD 1.x, 2.x and SDXL; pass turbo, or no")
    is_distilled = overrides.distilled == "turbo" if overrides.distilled else None
    config = empty_component_of(source, "transformer").config
    title, defaults = recipe.variant(source, config, is_distilled)
    vae_fields = describe_vae(vae)
    side = config.get("sample_size", _USUAL_SAMPLE_SIZE) * vae_fields["vae_scale"]
    width, height = overrides.native_size or source.index.get("_native_size") or (side, side)

    tokenizers = {name: _load_tokenizer(source, name, needs_vocabularies) for name in source.text_encoders}
    fields = {
        "native_width": width,
        "native_height": height,
        **vae_fields,
        "vae_shift": vae.get("shift_factor") or 0.0,
        "prompts": [_prompt_format(source, recipe, name, tokenizer) for name, tokenizer in tokenizers.items()],
    }
    architecture = recipe.architecture(**fields | recipe.dimensions(source, config, is_distilled))
    if config.in_channels != recipe.input_channels(architecture):
        raise unsupported_model_error(source.label, f"its transformer takes {config.in_channels} channels")
    family = Family(
        title,
        PLAIN,
        (width, height),
        with_overrides(defaults, overrides),
        FLOW_MATCH_EULER,
        source.scheduler_config,
        {},
    )
    return family, architecture, [Vocabulary(tokenizer, [], {}) for tokenizer in tokenizers.values()]


def _load_tokenizer(source: Source, encoder: str, is_needed: bool) -> Any:
    """Returns None if it is not needed and has no vocabulary."""
    try:
        folder = tokenizer_folder(source, encoder)
    except ExportError:
        if is_needed:
            raise
        return None
    tokenizer_class: Any = getattr(transformers, str(source.class_of(folder.name)), None)
    if transformers.PreTrainedTokenizerFast not in getattr(tokenizer_class, "__mro__", ()):
        raise unsupported_model_error(source.label, f"its {folder.name} is a {source.class_of(folder.name)}")
    return tokenizer_class.from_pretrained(folder, trust_remote_code=False)


def _prompt_format(source: Source, recipe: TransformerRecipe, encoder: str, tokenizer: Any) -> PromptFormat:
    length = recipe.prompt_lengths[encoder] or source.components[encoder].config.get("max_position_embeddings", 77)
    if tokenizer is None:
        return PromptFormat(length, [], [], 0)
    if not recipe.prompt_lengths[encoder]:
        length = min(length, tokenizer.model_max_length)
    if recipe.chat_options is None:
        # What it puts around any text.
        encoded = tokenizer("a", return_special_tokens_mask=True)
        ids, is_special = encoded.input_ids, encoded.special_tokens_mask
        start, end = is_special.index(0), len(ids) - is_special[::-1].index(0)
        return PromptFormat(length, ids[:start], ids[end:], tokenizer.pad_token_id)

    if not tokenizer.chat_template:
        raise ExportError(f"{source.label} is not a whole diffusers pipeline: its tokenizer has no chat template")
    message = {"role": "user", "content": _PLACEHOLDER}
    chat = tokenizer.apply_chat_template([message], tokenize=False, add_generation_prompt=True, **recipe.chat_options)
    before, _, after = chat.partition(_PLACEHOLDER)
    # The text after the last special token is tokenised with the prompt, since a token may span the two.
    specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content in before]
    split = max((before.rindex(token) + len(token) for token in specials), default=0)
    start_ids, end_ids = (tokenizer.encode(text, add_special_tokens=False) for text in (before[:split], after))
    return PromptFormat(length, start_ids, end_ids, tokenizer.pad_token_id, chat_opening=before[split:])
