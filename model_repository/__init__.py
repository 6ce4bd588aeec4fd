"""Each Triton model of a pipeline, with SD 1.5's dims. Export fills in the names, dims and limits."""

from pathlib import Path

TEMPLATES = Path(__file__).parent
