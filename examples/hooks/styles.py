"""Named styles. A caller picks one with `extra`.

ops export --hooks examples/hooks/styles.py
ops query "a lighthouse" --extra '{"style": "ink"}'
"""

from sdtriton.client import InvalidRequestError

# What each style adds to the prompt, and to the negative prompt.
STYLES = {
    "ink": ("ink drawing, fine lines, white paper", "colour, photo"),
    "oil": ("oil painting, thick brush strokes", "photo, flat colours"),
    "photo": ("photograph, 35 mm, natural light", "drawing, painting"),
}


def before(request):
    name = request.extra.get("style")
    if name is None:
        return
    if not isinstance(name, str) or name not in STYLES:
        raise InvalidRequestError(f"style must be one of {', '.join(STYLES)}")
    wanted, unwanted = STYLES[name]
    request.prompt = join(request.prompt, wanted)
    request.negative_prompt = join(request.negative_prompt, unwanted)


def after(request, result):
    result.info["style"] = request.extra.get("style")


def join(*parts):
    return ", ".join(part for part in parts if part)
