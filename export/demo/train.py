"""Trains a demo model: `python -m sdtriton.export.demo.train FOLDER`.

Each stage is seeded, and saved when it is done, so `--start` can resume from any of them.
"""

import argparse
import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import DiffusionPipeline

from . import transformer_stages, unet_stages
from .architecture import build_pipeline, build_transformer_pipeline


class _Recipe(NamedTuple):
    build: Callable[[], DiffusionPipeline]
    stages: dict[str, Any]
    saved_dtype: torch.dtype


_RECIPES = {
    "demo": _Recipe(build_pipeline, unet_stages.STAGES, torch.float32),
    "demo-transformer": _Recipe(build_transformer_pipeline, transformer_stages.STAGES, torch.float16),
}


def train_demo(model: str, folder: Path, start: str | None, seed: int) -> None:
    """Runs the stages from `start` on, or all of them, and saves the model into `folder` after each."""
    # Each image size compiles its own convolutions, and oneDNN would forget them before the size came round again.
    os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = os.environ["LRU_CACHE_CAPACITY"] = "100000"
    # The layers are too small to gain from a second thread.
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    recipe = _RECIPES[model]
    stages = list(recipe.stages)
    if start:
        pipeline = DiffusionPipeline.from_pretrained(folder, disable_mmap=True)
        stages = stages[stages.index(start) :]
    else:
        pipeline = recipe.build()
    for stage in stages:
        torch.manual_seed(seed)
        recipe.stages[stage](pipeline.to(torch.float32), random.Random(seed))
        pipeline.to(recipe.saved_dtype, silence_dtype_warnings=True).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a demo model into FOLDER.")
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--model", choices=list(_RECIPES), default="demo", help="By default demo.")
    parser.add_argument("--start", metavar="STAGE", help="Resume FOLDER's model at this stage.")
    parser.add_argument("--seed", type=int, default=0, help="By default 0.")
    arguments = parser.parse_args()
    if arguments.folder.is_file():
        parser.error(f"{arguments.folder} is a file")
    if arguments.start not in (None, *(stages := _RECIPES[arguments.model].stages)):
        parser.error(f"the stages of {arguments.model} are {', '.join(stages)}")
    train_demo(arguments.model, arguments.folder, arguments.start, arguments.seed)


if __name__ == "__main__":
    main()
