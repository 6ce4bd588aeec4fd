"""Z-Image Turbo, and the Z-Image that it was distilled from."""

from typing import Any, ClassVar

from ...pipeline.models.zimage import ZImage
from ...pipeline.spec.manifest import Defaults
from ..errors import ExportError, unsupported_model_error
from ..sources.names import ModelName
from ..sources.source import Source
from ..sources.weight_files import Shapes
from .recipe import QWEN_PREFIXES, VAE_PREFIXES, TransformerRecipe, Variant

_TURBO, _BASE = "Tongyi-MAI/Z-Image-Turbo", "Tongyi-MAI/Z-Image"
# The two models' configs differ only in their schedulers' shift.
_TURBO_SHIFT = 3
_IN_A_BLOCK = {
    "qkv": ("to_q", "to_k", "to_v"),
    "q_norm": ("norm_q",),
    "k_norm": ("norm_k",),
    "out": ("to_out.0",),
}


class _ZImageRecipe(TransformerRecipe):
    architecture = ZImage
    pipelines = ("ZImagePipeline", "ZImageImg2ImgPipeline", "ZImageInpaintPipeline")
    prompt_lengths: ClassVar = {"text_encoder": 512}
    chat_options: ClassVar = {"enable_thinking": True}
    original_names: ClassVar = {
        "x_embedder": ("all_x_embedder.2-1",),
        "final_layer.adaLN_modulation.1": ("all_final_layer.2-1.adaLN_modulation.1",),
        "final_layer.linear": ("all_final_layer.2-1.linear",),
        # Some files have this layer, which nothing uses.
        "norm_final": (),
        **{
            f"{blocks}.{{}}.attention.{original}": tuple(f"{blocks}.{{}}.attention.{name}" for name in names)
            for blocks in ("noise_refiner", "context_refiner", "layers")
            for original, names in _IN_A_BLOCK.items()
        },
    }
    checkpoint_marks = ("noise_refiner.", "cap_pad_token")
    checkpoint_prefixes: ClassVar = {"vae": VAE_PREFIXES, "text_encoder": QWEN_PREFIXES}

    def base_model(self, name: ModelName, shapes: Shapes) -> str:
        if "turbo" in name.words:
            return _TURBO
        raise ExportError(
            f"{name.text} is Z-Image, and doesn't say whether it is Turbo; pass --config {_TURBO} or --config {_BASE}"
        )

    def variant(self, source: Source, config: Any, is_distilled: bool | None) -> Variant:
        if is_distilled is None:
            is_distilled = source.scheduler_config.get("shift") == _TURBO_SHIFT
        if is_distilled:
            return Variant("Z-Image Turbo", Defaults(steps=8, guidance_scale=1.0, strength=0.6))
        return Variant("Z-Image", Defaults(steps=28, guidance_scale=4.0, strength=0.6))

    def dimensions(self, source: Source, config: Any, is_distilled: bool | None) -> dict[str, Any]:
        if not config.n_refiner_layers or 2 not in config.all_patch_size:
            raise unsupported_model_error(source.label, "its transformer has other first layers than Z-Image's")
        return {"width": config.dim, "patch_size": 2, "text_width": config.cap_feat_dim}


RECIPE = _ZImageRecipe()
