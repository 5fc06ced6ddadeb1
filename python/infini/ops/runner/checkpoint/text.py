"""What the runner asks of a tokenizer, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from types import MappingProxyType
from typing import Protocol, TypeAlias, TypedDict


class Message(TypedDict):
    role: str  # `system`, `user` or `assistant`.
    content: str


# A text, or a conversation that awaits the assistant's next message.
Prompt: TypeAlias = str | list[Message]


def messages_of(prompt: Prompt) -> list[Message]:
    return [Message(role="user", content=prompt)] if isinstance(prompt, str) else prompt


class Detokenizer(Protocol):
    """Joined, the pieces are the text that an answer adds to its prompt."""

    def __call__(self, token: int) -> str:
        """Takes the next token, and returns the text that no later one can change."""

    def finish(self) -> str:
        """The text that was held back."""


class Text(ABC):
    end_tokens: frozenset[int] = frozenset()
    special_tokens: Mapping[int, str] = MappingProxyType({})  # How each is spelled.

    @abstractmethod
    def encode_batch(self, prompts: Sequence[Prompt], *, chat: bool) -> list[list[int]]:
        """With `chat`, each text becomes a user's message, if the model has a chat template."""

    @abstractmethod
    def decoder(self, prompt: Sequence[int] = (), spelled: Set[int] = frozenset()) -> Detokenizer:
        """Decodes the answer to `prompt`, token by token. Only special tokens in `spelled` show."""

    def encode(self, prompt: Prompt, *, chat: bool) -> list[int]:
        return self.encode_batch([prompt], chat=chat)[0]
