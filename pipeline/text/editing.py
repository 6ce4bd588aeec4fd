"""Prompt editing in `prompt_syntax=a1111`: `[from:to:when]`, `[to:when]`, `[from::when]` and `[this|that]`."""

import re
from dataclasses import dataclass, field

from ...client.errors import InvalidRequestError

_PIECE = re.compile(r"\\.|[][():|]|[^][():|\\]+|\\", re.DOTALL)
_WHEN = re.compile(r"\s*([+-]?(?:\d{1,9}(?:\.\d*)?|\.\d+))\s*")


@dataclass
class _Switch:
    """`[before:after:when]`: one text until a step, and another from then on."""

    before: "list[_Part]"
    after: "list[_Part]"
    # With a point, a share of the steps. Without, a step.
    when: str

    def at(self, step: int, steps: int) -> "list[_Part]":
        last_before = int(float(self.when) * steps) if "." in self.when else int(self.when)
        return self.before if step < last_before else self.after


@dataclass
class _Alternation:
    """`[this|that]`: each text in turn, a step each."""

    options: "list[list[_Part]]"

    def at(self, step: int, steps: int) -> "list[_Part]":
        return self.options[step % len(self.options)]


_Part = str | _Switch | _Alternation


@dataclass
class _Bracket:
    """A `[` that is open, with what has come since: sections, and the colons or bars between them."""

    sections: list[list[_Part]] = field(default_factory=lambda: [[]])
    separators: str = ""
    # A colon inside these belongs to a weight.
    open_parentheses: int = 0

    def as_text(self) -> list[_Part]:
        parts: list[_Part] = []
        for separator, section in zip("[" + self.separators, self.sections, strict=True):
            parts += [separator, *section]
        return parts


class EditedPrompt:
    """A prompt that may change from step to step. Brackets that edit nothing are left for `read_emphasis`.

    Call `read_emphasis` on the prompt first, since that limits its nesting.
    """

    def __init__(self, name: str, prompt: str) -> None:
        self._name = name
        brackets = [_Bracket()]
        for piece in _PIECE.findall(prompt):
            bracket, is_inside = brackets[-1], len(brackets) > 1
            if piece == "[":
                brackets.append(_Bracket())
            elif piece == "]" and is_inside:
                brackets.pop()
                brackets[-1].sections[-1] += self._close(bracket)
            elif piece in ":|" and is_inside and not bracket.open_parentheses:
                bracket.separators += piece
                bracket.sections.append([])
            else:
                bracket.open_parentheses = max(0, bracket.open_parentheses + (piece == "(") - (piece == ")"))
                bracket.sections[-1].append(piece)
        self._parts = brackets[0].sections[0] + [part for unclosed in brackets[1:] for part in unclosed.as_text()]

    def by_step(self, steps: int) -> list[str]:
        """Returns the prompt's text at each step."""
        if all(isinstance(part, str) for part in self._parts):
            return [_text_at(self._parts, 0, steps)] * steps
        return [_text_at(self._parts, step, steps) for step in range(steps)]

    def _close(self, bracket: _Bracket) -> list[_Part]:
        """Reads what a bracket that has just been closed means."""
        *texts, last = bracket.sections
        kinds = set(bracket.separators)
        if kinds == {"|"}:
            return [_Alternation(bracket.sections)]
        when = len(last) == 1 and isinstance(last[0], str) and _WHEN.fullmatch(last[0])
        if when and bracket.separators == ":":
            return [_Switch([], texts[0], when[1])]
        if when and bracket.separators == "::":
            return [_Switch(texts[0], texts[1], when[1])]
        if "|" in kinds or (when and kinds):
            raise InvalidRequestError(
                f"{self._name} has brackets that are neither [from:to:when] nor [this|that]; "
                "nest them, as in [[a|b]:c:0.5]"
            )
        return [*bracket.as_text(), "]"]


def _text_at(parts: list[_Part], step: int, steps: int) -> str:
    """Returns the text at one step, counted from 0."""
    return "".join(part if isinstance(part, str) else _text_at(part.at(step, steps), step, steps) for part in parts)
