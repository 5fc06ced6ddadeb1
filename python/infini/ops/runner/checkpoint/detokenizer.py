"""Streams a tokenizer's text, which is not the texts of its tokens one after another.

A decoder drops the space that opens a text, joins the bytes of a character, and with byte fallback
turns a whole run of byte tokens into U+FFFD if any is invalid. `tokenizers.decoders.DecodeStream`
raises when that changes text which it has given out, and cannot give out what it holds at the end.
"""

import re
from collections.abc import Sequence, Set

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class IncrementalDetokenizer:
    """Special tokens, and ids that the tokenizer lacks, have no text."""

    def __init__(self, tokenizer: Tokenizer, special: Set[int], prompt: Sequence[int]) -> None:
        self._tokenizer, self._special = tokenizer, special
        self._pending: list[int] = []
        # The latest tokens whose text is out. They never begin inside a run of bytes.
        self._context: list[int] = []
        for token in filter(self._has_text, reversed(prompt)):
            self._context.append(token)
            if not self._is_byte(token):
                break
        self._context.reverse()

    def __call__(self, token: int) -> str:
        if not self._has_text(token):
            return ""
        self._pending.append(token)
        if self._is_byte(token):
            return ""
        text = self._pending_text()
        if text.endswith("\ufffd"):  # The rest of that character may follow.
            return ""
        self._context, self._pending = self._pending, []
        return text

    def finish(self) -> str:
        return self._pending_text()

    def _pending_text(self) -> str:
        before = self._decode(self._context)
        after = self._decode(self._context + self._pending)
        if after.startswith(before):
            return after[len(before) :]
        # Invalid bytes have joined a run at the prompt's end, whose text is not ours to change.
        return self._decode(self._pending)

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def _has_text(self, token: int) -> bool:
        return token not in self._special and self._tokenizer.id_to_token(token) is not None

    def _is_byte(self, token: int) -> bool:
        return _BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or "") is not None
