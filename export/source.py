"""Finds the model to export, and checks that it is one we serve before its weights are fetched."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .demo import MODEL_FOLDER
from .errors import ExportError

WEIGHTED_COMPONENTS = ("text_encoder", "unet", "vae")
_PIPELINES = ("StableDiffusionPipeline", "StableDiffusionImg2ImgPipeline", "StableDiffusionInpaintPipeline")
_VAES = ("AutoencoderKL", "AutoencoderTiny")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_CONFIGS = ["model_index.json", "scheduler/*.json", "tokenizer/*", *(f"{c}/*.json" for c in WEIGHTED_COMPONENTS)]
# Not the fp16, non-EMA and pickled twins that a hub repository often holds as well.
_WEIGHTS = ("*model.safetensors", "*model-?????-of-?????.safetensors")


@dataclass(frozen=True)
class Source:
    """A model in diffusers' format, on this disk."""

    label: str
    folder: Path
    # Takes the place of the model's own.
    vae: "Source | None" = None

    def path(self, file: str) -> Path:
        component, _, rest = file.partition("/")
        return self.vae.folder / rest if self.vae and component == "vae" else self.folder / file

    def read_json(self, file: str) -> dict[str, Any]:
        try:
            content = json.loads(self.path(file).read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            problem = "is missing" if isinstance(error, FileNotFoundError) else f"can't be read ({error})"
            raise ExportError(f"{self.label} is not a whole diffusers pipeline: its {file} {problem}") from error
        if not isinstance(content, dict):
            raise ExportError(f"{self.label} is not a diffusers pipeline: its {file} is not a JSON object")
        return content

    def class_of(self, component: str) -> str | None:
        entry = self.read_json("model_index.json").get(component)
        return entry[-1] if isinstance(entry, list) and entry else None

    def weights(self, component: str) -> list[Path]:
        return sorted(path for pattern in _WEIGHTS for path in self.path(component).glob(pattern))

    def digest(self, component: str) -> str:
        files = [self.path(component) / "config.json", *self.weights(component)]
        return hashlib.sha256("".join(map(sha256_of, files)).encode()).hexdigest()


def open_source(model: str, vae: str | None = None) -> Source:
    """Each is a folder or a Hugging Face id, and `model` may be `demo`."""
    other_vae = _open_vae(vae) if vae else None
    path = Path(model).expanduser()
    if model == "demo":
        source = Source(model, MODEL_FOLDER)
    elif path.is_dir():
        # Clients can read the label, so it leaves out where the folder is.
        source = Source(path.resolve().name, path)
    elif path.is_file() or path.suffix in (".safetensors", ".ckpt"):
        raise ExportError(f"{model} is not a folder; --model takes a diffusers folder, a Hugging Face id or `demo`")
    elif _HUB_ID.fullmatch(model):
        _check_family(Source(model, _download(model, _HUB_CONFIGS)))
        weights = [f"{component}/{pattern}" for component in WEIGHTED_COMPONENTS for pattern in _WEIGHTS]
        source = Source(model, _download(model, _HUB_CONFIGS + weights))
    else:
        raise ExportError(f"There is no folder {model}; --model takes a diffusers folder, a Hugging Face id or `demo`")
    _check_family(source)
    if other_vae:
        _check_latents_match(source, other_vae)
        source = replace(source, vae=other_vae)
    for component in WEIGHTED_COMPONENTS:
        if not source.weights(component):
            raise ExportError(
                f"{source.label} has no plain .safetensors weights in {component}/ (no pickles or variants); "
                "load it in diffusers and call save_pretrained()"
            )
    return source


def is_tiny(vae_config: dict[str, Any]) -> bool:
    return vae_config.get("_class_name") == "AutoencoderTiny"


def decoder_widths(vae_config: dict[str, Any]) -> list[int]:
    """The channels at each size, from the picture's own down."""
    if is_tiny(vae_config):
        return vae_config.get("decoder_block_out_channels", [64] * 4)[::-1]
    return vae_config.get("block_out_channels", [64])


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _open_vae(vae: str) -> Source:
    """A VAE by itself, or another pipeline's."""
    folder, label = Path(vae).expanduser(), vae
    if folder.is_dir():
        label = folder.resolve().name
    elif _HUB_ID.fullmatch(vae) and not folder.exists() and folder.suffix not in (".safetensors", ".ckpt", ".pt"):
        files = ("config.json", "diffusion_pytorch_model.safetensors")
        folder = _download(vae, [f"{parent}{file}" for parent in ("", "vae/") for file in files])
    else:
        raise ExportError(f"There is no folder {vae}; --vae takes a diffusers folder or a Hugging Face id")
    source = Source(label, folder / "vae" if (folder / "vae/config.json").is_file() else folder)
    kind = source.read_json("config.json").get("_class_name") if source.path("config.json").is_file() else None
    if kind not in _VAES:
        found = f"is a {kind}" if kind else "has no config.json that names its class"
        raise ExportError(f"{vae} {found}; --vae takes an AutoencoderKL or an AutoencoderTiny")
    if not source.weights(""):
        raise ExportError(f"{vae} has no plain .safetensors weights; load it in diffusers and call save_pretrained()")
    return source


def _check_latents_match(source: Source, vae: Source) -> None:
    def latents(config: dict[str, Any]) -> str:
        return f"{config.get('latent_channels', 4)} channels at 1/{2 ** (len(decoder_widths(config)) - 1)} size"

    needed, given = latents(source.read_json("vae/config.json")), latents(vae.read_json("config.json"))
    if needed != given:
        raise ExportError(f"{source.label} needs latents of {needed}, and {vae.label} has {given}; pass another --vae")


def _download(model: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=patterns))
    except errors.GatedRepoError as error:
        raise ExportError(f"{model} is gated; accept its terms on Hugging Face, then set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise ExportError(
            f"{model} is neither a folder nor a model on Hugging Face; check the spelling, or set HF_TOKEN"
        ) from error
    except Exception as error:  # The hub's client, its HTTP library and the disk each have their own errors.
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise ExportError(
            f"{model} could not be downloaded ({cause}); check the network and the disk, or try --model demo"
        ) from error


def _check_family(source: Source) -> None:
    pipeline = source.read_json("model_index.json").get("_class_name")
    if pipeline not in _PIPELINES:
        raise _not_served(source, f"it is a {pipeline}")
    for component, expected in (("text_encoder", ("CLIPTextModel",)), ("vae", _VAES)):
        if source.class_of(component) not in expected:
            raise _not_served(source, f"its {component} is a {source.class_of(component)}")
    unet = source.read_json("unet/config.json")
    if unet.get("in_channels", 4) != source.read_json("vae/config.json").get("latent_channels", 4):
        raise _not_served(source, f"its UNet takes {unet.get('in_channels', 4)} channels")
    for extra_input in ("time_cond_proj_dim", "addition_embed_type", "class_embed_type", "num_class_embeds"):
        if unet.get(extra_input):
            raise _not_served(source, f"its UNet sets {extra_input}")
    if source.read_json("text_encoder/config.json").get("use_attention_mask"):
        raise _not_served(source, "its text encoder takes an attention mask")


def _not_served(source: Source, reason: str) -> ExportError:
    return ExportError(f"{source.label} can't be served: {reason}. Use a Stable Diffusion 1.x text-to-image model")
