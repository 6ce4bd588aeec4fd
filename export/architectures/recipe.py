"""What export must know of a diffusion transformer. It is read before torch is imported, so it must stay light."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ...pipeline.models.transformer import DiffusionTransformer
from ...pipeline.spec.manifest import Defaults

# That package imports this one.
if TYPE_CHECKING:
    from ..sources.names import ModelName
    from ..sources.source import Config, Source
    from ..sources.weight_files import Shapes

# For each layer in the model's original code, the layers in diffusers that its outputs are split among. `{}` stands
# for a block's number. Single files and most LoRAs have the original names.
OriginalNames = dict[str, tuple[str, ...]]


class Variant(NamedTuple):
    """One of an architecture's published models."""

    # For people, such as `SD 3.5 Large Turbo`.
    title: str
    defaults: Defaults


class TransformerRecipe(ABC):
    """Each architecture's file in this folder has one subclass."""

    architecture: ClassVar[type[DiffusionTransformer]]
    # The classes of diffusers' pipelines that model_index.json may name.
    pipelines: ClassVar[tuple[str, ...]]
    # The tokens that each text encoder takes. None stands for as many as it has positions for.
    prompt_lengths: ClassVar[dict[str, int | None]]
    # The text encoder that `--no-t5` leaves out, if the model was trained to do without one.
    optional_encoder: ClassVar[str | None] = None
    # For a chat model: what its template is given, besides the prompt.
    chat_options: ClassVar[dict[str, Any] | None] = None
    vae_classes: ClassVar[tuple[str, ...]] = ("AutoencoderKL", "AutoencoderTiny")

    original_names: ClassVar[OriginalNames]
    # Pieces of tensor names, in a single file, that this transformer has all of and no other does.
    checkpoint_marks: ClassVar[tuple[str, ...]]
    # The prefixes of the other components' tensors, in a single file that has them too.
    checkpoint_prefixes: ClassVar[dict[str, tuple[str, ...]]]

    @abstractmethod
    def base_model(self, name: "ModelName", shapes: "Shapes") -> str:
        """Returns the hub's model that has the configs for a single file, and any components that it lacks."""

    @abstractmethod
    def variant(self, source: "Source", config: Any, is_distilled: bool | None) -> Variant:
        """`config` is the transformer's, with its defaults. `is_distilled` is what `--distilled` says, if given."""

    @abstractmethod
    def dimensions(self, source: "Source", config: Any, is_distilled: bool | None) -> dict[str, Any]:
        """Returns the architecture's fields from `width` on, and any of the VAE's that differ from its config."""

    def input_channels(self, architecture: DiffusionTransformer) -> int:
        """Returns the transformer's `in_channels` in a model that takes nothing but the latents."""
        return architecture.latent_channels

    def trimmed(self, component: str, config: "Config") -> "Config":
        """Returns a component's config without any layers that the model never reads."""
        return config


VAE_PREFIXES = ("first_stage_model.", "vae.")
CLIP_L_PREFIXES = ("text_encoders.clip_l.transformer.",)
T5_PREFIXES = ("text_encoders.t5xxl.transformer.",)
QWEN_PREFIXES = ("text_encoders.qwen3_4b.transformer.", "text_encoders.qwen3_8b.transformer.")


def two_stream_names(first_mlp: str, second_mlp: str) -> OriginalNames:
    """Returns the names that FLUX.1 and FLUX.2 share. The two differ in diffusers' names for an MLP's layers."""
    block = "transformer_blocks.{}"
    names: OriginalNames = {
        "img_in": ("x_embedder",),
        "txt_in": ("context_embedder",),
        "final_layer.adaLN_modulation.1": ("norm_out.linear",),
        "final_layer.linear": ("proj_out",),
        "single_blocks.{}.norm.query_norm": (f"single_{block}.attn.norm_q",),
        "single_blocks.{}.norm.key_norm": (f"single_{block}.attn.norm_k",),
    }
    for stream, projection, norm, out, mlp in (
        ("img", "to_{}", "norm", "to_out.0", "ff"),
        ("txt", "add_{}_proj", "norm_added", "to_add_out", "ff_context"),
    ):
        original = f"double_blocks.{{}}.{stream}"
        names |= {
            f"{original}_attn.qkv": tuple(f"{block}.attn.{projection.format(each)}" for each in "qkv"),
            f"{original}_attn.norm.query_norm": (f"{block}.attn.{norm}_q",),
            f"{original}_attn.norm.key_norm": (f"{block}.attn.{norm}_k",),
            f"{original}_attn.proj": (f"{block}.attn.{out}",),
            f"{original}_mlp.0": (f"{block}.{mlp}.{first_mlp}",),
            f"{original}_mlp.2": (f"{block}.{mlp}.{second_mlp}",),
        }
    return names
