"""One sequence whose cache outlives its answer, so that the next prompt reuses what they share."""

from collections.abc import Container, Iterator, Sequence, Set

from infini import ops
from infini.ops.runner.blocks import Decoder
from infini.ops.runner.checkpoint import Sampling
from infini.ops.runner.devices import Array, Arrays, Ranks
from infini.ops.runner.engine import Engine

# A prompt's last few tokens open the answer, as `<think>` does, and the next prompt may lack them.
# So recurrent state is saved this many tokens before the end.
_OPENING_TOKENS = 16


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _copy(sources: Sequence[Array], outs: Sequence[Array]) -> None:
    """Each to the start of its output, which may be larger."""
    for source, out in zip(sources, outs, strict=True):
        ops.copy(source, False, out[tuple(map(slice, source.shape))])


class PrefixCache:
    """Keys and values can go back to any token, and recurrent state only to its one saved copy.

    The cache doubles as needed, up to the model's context. An exception, such as Ctrl-C's, may
    come at any point: what is about to be overwritten is always disowned first.
    """

    def __init__(self, model: Decoder, arrays: Arrays, ranks: Ranks, sampling: Sampling) -> None:
        self._model, self._arrays, self._ranks, self._sampling = model, arrays, ranks, sampling
        self._engine: Engine | None = None
        self._tokens: list[int] = []  # Those whose keys and values are in the cache.
        self._is_current = False  # Whether the recurrent state has seen exactly those.
        self._saved: list[Array] = []
        self._saved_length = 0  # How many of them the saved state has seen.
        self.reused = 0  # The tokens of the latest prompt that were not computed again.

    def generate(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        end_tokens: Set[int] = frozenset(),
        stopped: Container[int] = (),
    ) -> Iterator[dict[int, int]]:
        """As `Engine.generate`, for a batch of one."""
        engine = self._engine_with_room(prompt, max_tokens)
        self._prefill(engine, prompt)
        answer: list[int] = []
        for step in engine.decode(max_tokens, end_tokens, stopped):
            self._tokens += answer[-1:]  # The step that chose a token has cached the one before.
            answer.append(step[0])
            yield step
        # A GPU runs a step ahead, so it may have cached the last token too.
        self._tokens = [*prompt, *answer][: engine.cached_lengths()[0]]
        self._is_current = True

    def _engine_with_room(self, prompt: Sequence[int], max_tokens: int) -> Engine:
        old, positions = self._engine, len(prompt) + max_tokens
        if old is not None and positions <= old.positions:
            return old
        power_of_two = 1 << (positions - 1).bit_length()
        room = max(max_tokens, min(power_of_two, self._model.config.context) - len(prompt))
        new = Engine(self._model, self._arrays, self._ranks, [prompt], room, self._sampling)
        if old is not None:
            for block, arrays in old.state.items():
                _copy(arrays, new.state[block])
        self._engine = new
        return new

    def _prefill(self, engine: Engine, prompt: Sequence[int]) -> None:
        recurrent = self._model.recurrent_arrays(engine.state)
        start = self.reused = self._rewind(recurrent, prompt)
        if recurrent:
            middle = max(start, len(prompt) - _OPENING_TOKENS)
            engine.feed(0, prompt, start, middle)
            self._tokens = list(prompt[:middle])
            self._save(recurrent)
            start = middle
        engine.feed(0, prompt, start, len(prompt))
        self._tokens = list(prompt)
        engine.begin_answers([prompt])

    def _rewind(self, recurrent: list[Array], prompt: Sequence[int]) -> int:
        """Goes back to the longest start of `prompt` that it can, and returns its length."""
        length = _common_length(self._tokens, prompt[:-1])  # The last token gives the logits.
        was_current, self._is_current = self._is_current, False
        if self._saved_length > length:
            self._saved_length = 0
        if recurrent and not (was_current and length == len(self._tokens)):
            length = self._saved_length
            if length:
                _copy(self._saved, recurrent)
        del self._tokens[length:]
        return length

    def _save(self, recurrent: list[Array]) -> None:
        self._saved_length = 0
        self._saved = self._saved or [
            self._arrays.zeros(tuple(array.shape), str(array.dtype).removeprefix("torch."))
            for array in recurrent
        ]
        _copy(recurrent, self._saved)
        self._saved_length = len(self._tokens)
