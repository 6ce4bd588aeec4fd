"""How a text encoder wants its tokens laid out."""

from dataclasses import dataclass

from typing_extensions import TypedDict


@dataclass(frozen=True)
class PromptFormat:
    """One chunk of a prompt is `start_tokens`, the prompt's own tokens, `end_tokens`, and padding up to `length`."""

    length: int
    start_tokens: list[int]
    end_tokens: list[int]
    pad_token: int
    # For a chat model: what its template puts between the start tokens and the prompt, such as the speaker's name.
    chat_opening: str | None = None

    @property
    def capacity(self) -> int:
        """How many tokens fit between the start and the end."""
        return self.length - len(self.start_tokens) - len(self.end_tokens)


class StoredPromptFormat(TypedDict):
    """The keys of PromptFormat in `manifest.json`."""

    length: int
    start_tokens: list[int]
    end_tokens: list[int]
    pad_token: int
    chat_opening: str | None
