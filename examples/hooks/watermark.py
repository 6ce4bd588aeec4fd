"""Writes a line of text in the bottom right corner of every image.

ops export --hooks examples/hooks/watermark.py
"""

from PIL import ImageDraw, ImageFont

TEXT = "made with AI"


def after(request, result):
    width, height = result.image.size
    font_size = max(8, min(width, height) // 24)
    corner = (width - font_size // 2, height - font_size // 2)
    ImageDraw.Draw(result.image).text(
        corner,
        TEXT,
        font=ImageFont.load_default(font_size),
        anchor="rd",
        fill="white",
        # An outline, so that it shows on any background.
        stroke_fill="black",
        stroke_width=max(1, font_size // 16),
    )
    result.info["watermark"] = TEXT
