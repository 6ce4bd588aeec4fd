"""Reads `prompt_syntax=a1111`: `(word:1.3)`, `(word)`, `[word]` and `BREAK`."""

import re
from itertools import groupby
from typing import NamedTuple

from ...client.errors import InvalidRequestError

MAX_NESTING = 100
MAX_WEIGHT = 100
_STEP = 1.1
_PIECE = re.compile(
    r"\\(?P<escaped>[()\[\]\\])|:\s*(?P<weight>[+-]?(?:\d+(?:\.\d*)?|\.\d+))\s*\)|\bBREAK\b|\w+|[^()\[\]\\:\w]+|.",
    re.DOTALL,
)
_OPENERS = {")": "(", "]": "["}
_FACTORS = {"(": _STEP, "[": 1 / _STEP}


class Phrase(NamedTuple):
    """A run of text that has one weight."""

    text: str
    weight: float


def read_emphasis(name: str, prompt: str) -> list[list[Phrase]]:
    """Returns the phrases of each section between BREAKs. A bracket that is left open applies to the end."""
    # None stands for a BREAK.
    texts: list[str | None] = []
    weights: list[float] = []
    starts: dict[str, list[int]] = {"(": [], "[": []}

    def close(opener: str, factor: float) -> None:
        start = starts[opener].pop()
        weights[start:] = [weight * factor for weight in weights[start:]]

    for match in _PIECE.finditer(prompt):
        piece = match[0]
        if piece in starts:
            starts[piece].append(len(texts))
            if sum(map(len, starts.values())) > MAX_NESTING:
                raise InvalidRequestError(f"{name} may nest brackets at most {MAX_NESTING} deep")
        elif match["weight"] and starts["("]:
            close("(", float(match["weight"]))
        elif piece in _OPENERS and starts[_OPENERS[piece]]:
            close(_OPENERS[piece], _FACTORS[_OPENERS[piece]])
        elif piece == "BREAK":
            texts.append(None)
            weights.append(1)
        else:
            texts.append(match["escaped"] or piece)
            weights.append(1)
    for opener, unclosed in starts.items():
        while unclosed:
            close(opener, _FACTORS[opener])
    if not all(abs(weight) <= MAX_WEIGHT for weight in weights):
        raise InvalidRequestError(f"{name} must have weights from -{MAX_WEIGHT} to {MAX_WEIGHT}")

    return _to_sections(texts, weights)


def _to_sections(texts: list[str | None], weights: list[float]) -> list[list[Phrase]]:
    """Starts a section at each None, and joins neighbouring texts that have the same weight."""
    sections: list[list[Phrase]] = [[]]
    for (is_break, weight), run in groupby(zip(texts, weights, strict=True), lambda each: (each[0] is None, each[1])):
        if is_break:
            sections += [[] for _ in run]
        else:
            sections[-1].append(Phrase("".join(text or "" for text, _ in run), weight))
    return sections
