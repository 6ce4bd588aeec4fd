"""The model repository: the folder that export writes and Triton serves.

Each subfolder here is the template of one Triton model, with SD 1.5's dims. The modules fill the templates in, lay a
pipeline out on disk, and read and write its manifest.
"""

from pathlib import Path

TEMPLATES = Path(__file__).parent
