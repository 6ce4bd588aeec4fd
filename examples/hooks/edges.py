"""Makes a ControlNet's control image from the photo's edges, so that callers need send only the photo.

ops export --controlnet lllyasviel/sd-controlnet-canny --hooks examples/hooks/edges.py
ops query "the same in winter" --image house.jpg --strength 1
"""

import numpy as np
from PIL import Image
from skimage.feature import canny

# Edges are one pixel wide, so find them at about the size that the model draws. For SDXL, make this 1024.
LONGEST_SIDE = 768


def before(request):
    if request.control_image is not None or request.init_image is None:
        return
    grey = request.init_image.convert("L")
    grey.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    edges = canny(np.asarray(grey), sigma=1.5)
    request.control_image = Image.fromarray(edges)
