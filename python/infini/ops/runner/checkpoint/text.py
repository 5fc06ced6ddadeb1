"""What the runner asks of a tokenizer, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol


class Detokenizer(Protocol):
    """Joined, the pieces are the text that an answer adds to its prompt."""

    def __call__(self, token: int) -> str:
        """Takes the next token, and returns the text that no later one can change."""

    def finish(self) -> str:
        """The text that was held back."""


class Text(ABC):
    end_tokens: frozenset[int] = frozenset()

    @abstractmethod
    def encode_batch(self, prompts: Sequence[str], *, chat: bool) -> list[list[int]]:
        """With `chat`, each prompt becomes a user's message, if the model has a chat template."""

    @abstractmethod
    def decoder(self, prompt: Sequence[int] = ()) -> Detokenizer:
        """Decodes the answer to `prompt`, token by token."""

    def encode(self, prompt: str, *, chat: bool) -> list[int]:
        return self.encode_batch([prompt], chat=chat)[0]
