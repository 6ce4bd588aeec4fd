"""The demo models: a small Stable Diffusion pipeline and a small Z-Image one, which generate coloured shapes."""

from pathlib import Path

from ...pipeline.spec.manifest import DEMO_MODELS

MODEL_FOLDER = Path(__file__).parent / "model"
TRANSFORMER_FOLDER = Path(__file__).parent / "transformer_model"
DEMO_FOLDERS = dict(zip(DEMO_MODELS, (MODEL_FOLDER, TRANSFORMER_FOLDER), strict=True))
