"""Before the move: a TorchServe handler that turns a photo into a framed painting. See docs/moving.md."""

import io
import os

import torch
from diffusers import StableDiffusionImg2ImgPipeline
from PIL import Image, ImageOps
from ts.torch_handler.base_handler import BaseHandler
from ts.utils.util import PredictionException

PROMPT = "a watercolour painting, soft light"
NEGATIVE_PROMPT = "blurry, text"
LONGEST_SIDE = 512
FRAMES = ("white", "black")


class PaintingHandler(BaseHandler):
    def initialize(self, context):
        model = os.path.join(context.system_properties["model_dir"], "model")
        self.pipe = StableDiffusionImg2ImgPipeline.from_pretrained(model)
        if torch.cuda.is_available():
            self.pipe.to("cuda", torch.float16)
        self.initialized = True

    def preprocess(self, rows):
        requests = []
        for row in rows:
            frame = row.get("frame", b"white").decode()
            if frame not in FRAMES:
                raise PredictionException("frame must be white or black", 400)
            photo = Image.open(io.BytesIO(row.get("data") or row.get("body")))
            photo = ImageOps.autocontrast(ImageOps.exif_transpose(photo).convert("RGB"))
            scale = LONGEST_SIDE / max(photo.size)
            photo = photo.resize([max(8, round(side * scale / 8) * 8) for side in photo.size])
            seed = int(row.get("seed") or torch.seed())
            requests.append({"photo": photo, "frame": frame, "seed": seed})
        return requests

    def inference(self, requests):
        for request in requests:
            request["painting"] = self.pipe(
                PROMPT,
                negative_prompt=NEGATIVE_PROMPT,
                image=request["photo"],
                strength=0.6,
                num_inference_steps=20,
                guidance_scale=7,
                generator=torch.Generator("cpu").manual_seed(request["seed"]),
            ).images[0]
        return requests

    def postprocess(self, requests):
        files = []
        for request in requests:
            file = io.BytesIO()
            ImageOps.expand(request["painting"], 16, request["frame"]).save(file, "JPEG", quality=95, subsampling=0)
            files.append(file.getvalue())
        return files
