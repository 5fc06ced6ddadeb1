"""The text of an answer, as its tokens come."""

from collections.abc import Sequence, Set

from infini.ops.runner.checkpoint import Text

_END_OF_THINKING = "\n</think>\n\n"
# gpt-oss thinks in one channel and answers in another. We show that as other models write it.
_CHANNELS = {
    "<|channel|>analysis<|message|>": "<think>\n",
    "<|end|><|start|>assistant<|channel|>final<|message|>": _END_OF_THINKING,
    "<|channel|>final<|message|>": "",
}


def _settled_length(text: str, strings: Sequence[str]) -> int:
    """How much of `text` cannot become part of one of `strings`, whatever follows."""
    longest = max(map(len, strings), default=0)
    for start in range(max(len(text) - longest, 0), len(text)):
        if any(string.startswith(text[start:]) for string in strings):
            return start
    return len(text)


class Answer:
    """It ends before the first of `stops`, so it holds back text that may be the start of one."""

    def __init__(
        self, text: Text, prompt: Sequence[int], end_tokens: Set[int], stops: Sequence[str] = ()
    ) -> None:
        self._end_tokens, self._stops = end_tokens, stops
        self._channels = _CHANNELS if "<|channel|>" in text.special_tokens.values() else {}
        self._sought = [*stops, *self._channels]
        spelled = {
            token
            for token, spelling in text.special_tokens.items()
            if any(spelling in string for string in self._sought)
        }
        self._decoder = text.decoder(prompt, spelled)
        self._pieces: list[str] = []
        self._held = ""
        self._has_stopped = False
        self.has_ended = False  # By an end token or a stop string, and not for lack of room.

    def add(self, token: int) -> str:
        """Takes the next token, and returns the text that no later one can change."""
        if token in self._end_tokens:
            self.has_ended = True
            return ""
        return self._release(self._decoder(token), self._sought)

    def finish(self) -> str:
        """The text that was held back."""
        return self._release(self._decoder.finish(), ())

    @property
    def message(self) -> str:
        """The text so far, as a chat's history holds it. Most templates drop the thinking."""
        text = "".join(self._pieces)
        return text.rpartition(_END_OF_THINKING)[2] if self._channels else text

    def _release(self, piece: str, awaited: Sequence[str]) -> str:
        if self._has_stopped:
            return ""
        text = self._held + piece
        for marker, shown in self._channels.items():
            text = text.replace(marker, shown)
        starts = [text.index(stop) for stop in self._stops if stop in text]
        if starts:
            self.has_ended = self._has_stopped = True
        length = min(starts) if starts else _settled_length(text, awaited)
        self._held = text[length:]
        self._pieces.append(text[:length])
        return text[:length]
