"""The `demo` model: a small Stable Diffusion pipeline that generates coloured shapes."""

from pathlib import Path

MODEL_FOLDER = Path(__file__).parent / "model"
