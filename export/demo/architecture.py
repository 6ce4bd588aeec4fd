"""Builds the demo pipelines before training: one with SD 1.x's components and one with Z-Image's, far smaller."""

from diffusers import (
    AutoencoderKL,
    FlowMatchEulerDiscreteScheduler,
    PNDMScheduler,
    StableDiffusionPipeline,
    UNet2DConditionModel,
    ZImagePipeline,
    ZImageTransformer2DModel,
)
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer, Qwen2Tokenizer, Qwen3Config, Qwen3Model

from . import MODEL_FOLDER
from .scenes import COLOURS, SHAPES

_TEXT_WIDTH = 32
_CHAT_TOKENS = ["<|im_start|>", "<|im_end|>"]
# It words one message as Qwen3's does.
_CHAT_TEMPLATE = (
    "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant{{ '\\n' }}"
    "{% if not enable_thinking %}<think>\n\n</think>{{ '\\n\\n' }}{% endif %}"
)


def build_tokenizer() -> CLIPTokenizer:
    """Builds CLIP's byte-level BPE, with just the merges that make each known word one token."""
    letters = sorted(ByteLevel.alphabet())
    tokens = letters + [f"{letter}</w>" for letter in letters]
    merges: list[tuple[str, str]] = []

    def build() -> CLIPTokenizer:
        vocab = {token: index for index, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
        return CLIPTokenizer(vocab=vocab, merges=list(merges), model_max_length=77)

    for word in (*COLOURS, *SHAPES, "on", "background"):
        while len(pieces := build().tokenize(word)) > 1:
            merges.append((pieces[0], pieces[1]))
            tokens.append(pieces[0] + pieces[1])
    return build()


def build_pipeline() -> StableDiffusionPipeline:
    tokenizer = build_tokenizer()
    text_config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=_TEXT_WIDTH,
        intermediate_size=2 * _TEXT_WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(8, 16, 32, 48),
        norm_num_groups=2,
        sample_size=64,
    )
    unet = UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(48, 64, 64),
        layers_per_block=1,
        cross_attention_dim=_TEXT_WIDTH,
        attention_head_dim=4,
        norm_num_groups=4,
    )
    scheduler = PNDMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", skip_prk_steps=True, steps_offset=1
    )
    # As in SD 1.5's config: DDIM, made from this one, would otherwise clip the latents.
    scheduler.register_to_config(clip_sample=False)
    return StableDiffusionPipeline(
        vae=vae,
        text_encoder=CLIPTextModel(text_config),
        tokenizer=tokenizer,
        unet=unet,
        scheduler=scheduler,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def build_qwen_tokenizer() -> Qwen2Tokenizer:
    """Builds Qwen's byte-level BPE, with just the merges that make each known word one token."""
    tokens = sorted(ByteLevel.alphabet())
    merges: list[tuple[str, str]] = []

    def build() -> Qwen2Tokenizer:
        vocab = {token: index for index, token in enumerate([*dict.fromkeys(tokens), "<|endoftext|>", *_CHAT_TOKENS])}
        return Qwen2Tokenizer(
            vocab=vocab, merges=list(merges), extra_special_tokens=_CHAT_TOKENS, chat_template=_CHAT_TEMPLATE
        )

    words = [f" {word}" for word in (*COLOURS, *SHAPES, "a", "on", "background")]
    for word in (*words, *COLOURS, "user", "assistant"):
        while len(pieces := build().tokenize(word)) > 1:
            merges.append((pieces[0], pieces[1]))
            tokens.append(pieces[0] + pieces[1])
    return build()


def build_transformer_pipeline() -> ZImagePipeline:
    """Z-Image's prompts take the fewest tokens, so of all the transformers it is the quickest to train."""
    tokenizer = build_qwen_tokenizer()
    text_config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=_TEXT_WIDTH,
        intermediate_size=2 * _TEXT_WIDTH,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
    )
    vae = AutoencoderKL.from_pretrained(MODEL_FOLDER / "vae")
    # Any shift would do. With one, a test shows it if serving leaves the shift out.
    vae.register_to_config(shift_factor=0.1, _name_or_path="")
    transformer = ZImageTransformer2DModel(
        in_channels=vae.config.latent_channels,
        dim=96,
        n_layers=6,
        n_refiner_layers=1,
        n_heads=4,
        n_kv_heads=4,
        cap_feat_dim=_TEXT_WIDTH,
        axes_dims=[8, 8, 8],
    )
    pipeline = ZImagePipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(shift=2.0),
        vae=vae,
        text_encoder=Qwen3Model(text_config),
        tokenizer=tokenizer,
        transformer=transformer,
    )
    # Z-Image's configs have no place for it.
    pipeline.register_to_config(_native_size=[64, 64])
    return pipeline
