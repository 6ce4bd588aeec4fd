"""Reads what the name of a model or a LoRA says of it.

Anyone can call a file anything, so most names are only hints.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from .weight_files import WEIGHT_SUFFIXES

# `lcm` must start or end a word, since those letters turn up inside others, as in `realcmix`.
_DISTILLATIONS = {"turbo": r"turbo", "lightning": r"lightning", "lcm": r"(?<![a-z])lcm|lcm(?![a-z])"}
# This must not match the `2-step` of `mine-v2-step500`, which counts training steps.
_STEPS = r"(?<![\d.v])([1-8])[-_ ]?steps?(?![a-z]|[-_=]?\d\d)"
# Hyper-SD, DMD2, TCD and PCM.
_OTHER_DISTILLATIONS = r"(?<![a-z])(hyper[-_ ]?(sd|vae|$)|(dmd|tcd|pcm)(?![a-z]))"
_V_PREDICTION = r"(?<![a-z])v[-_ ]?(pred|param)|vpred"
_FAMILY_WORDS = {"sd", "sdv", "sdxl", "ssd"}
_FILE_WORDS = {"pytorch", "lora", "weights", "adapter", "model", "unet", "xl", "fp", "bf", "v", "b"}
# How Hugging Face's cache names a repository's folder.
_CACHE_PREFIX = "models--"


@dataclass(frozen=True)
class ModelName:
    """The name of a model's or a LoRA's file, folder or Hugging Face id."""

    text: str
    is_lora: bool = False

    @property
    def hinted_distillations(self) -> list[str]:
        """The distillations whose word appears anywhere in the name."""
        return [kind for kind, pattern in _DISTILLATIONS.items() if re.search(pattern, self._spaced)]

    @property
    def distillation(self) -> str | None:
        """The distillation, if the name can mean nothing else: `sdxl_lightning_4step`, but not `lightning_mcqueen`."""
        kinds = [kind for kind in _DISTILLATIONS if kind in self.words]
        if len(kinds) != 1:
            return None
        kind = kinds[0]
        if self.steps or "lcm lora" in " ".join(self.words):
            return kind
        # A LoRA that is called just `sdxl_lightning` may well draw lightning.
        if self.is_official and (kind == "lcm" or not self.is_lora):
            return kind
        return None

    @property
    def is_official(self) -> bool:
        """Whether the name has only a family and a method, as an official file's does: `sd_xl_turbo_1.0_fp16`."""
        words = set(self.words)
        return bool(words & _FAMILY_WORDS) and words <= {*_FAMILY_WORDS, *_FILE_WORDS, *_DISTILLATIONS, "step"}

    @property
    def steps(self) -> int | None:
        """The number of sampling steps that the name gives, as `4step` does."""
        match = re.search(_STEPS, self._spaced)
        return int(match[1]) if match else None

    @property
    def hints_at_few_steps(self) -> bool:
        return bool(self.steps or re.search(_OTHER_DISTILLATIONS, self._spaced))

    @property
    def hints_at_v_prediction(self) -> bool:
        return bool(re.search(_V_PREDICTION, self._spaced))

    @property
    def _spaced(self) -> str:
        """The name in lower case, with a space where a capital began a word, and with no owner and no file type."""
        path = Path(self.text)
        name = path.stem if path.suffix in WEIGHT_SUFFIXES else path.name
        return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower().replace("lo ra", "lora")

    @property
    def words(self) -> list[str]:
        return re.findall(r"[a-z]+", self._spaced)


def lora_name(path: Path) -> ModelName:
    """Returns a LoRA's name. diffusers and PEFT give every LoRA the same file name, so then it is the folder's."""
    name = ModelName(path.name, is_lora=True)
    if set(name.words) <= _FILE_WORDS:
        return ModelName(folder_name(path.absolute().parent), is_lora=True)
    return name


def folder_name(folder: Path) -> str:
    """Returns a folder's name, or for a commit's folder in Hugging Face's cache, the name of its model."""
    if folder.parent.name == "snapshots" and (repository := folder.parent.parent.name).startswith(_CACHE_PREFIX):
        return repository.rpartition("--")[2]
    return folder.name
