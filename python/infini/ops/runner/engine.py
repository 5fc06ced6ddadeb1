"""Generation for a fixed batch: pages, prefill, then decode steps that feed themselves."""

import itertools
import math
from collections.abc import Container, Iterator, Sequence, Set

import numpy as np
from numpy.typing import ArrayLike

from infini import ops
from infini.ops.runner.blocks import Decoder, ModelConfig
from infini.ops.runner.blocks.state import PAGE_SIZE, Capacity
from infini.ops.runner.blocks.step import Decode, Prefill
from infini.ops.runner.checkpoint import Sampling
from infini.ops.runner.devices import Array, Arrays, Ranks, upload
from infini.ops.runner.errors import RunnerError
from infini.ops.runner.sampler import RepetitionPenalty as RepetitionPenalty
from infini.ops.runner.sampler import Sampler

_REMEDIES = {
    "float16": "the model overflows float16; try --dtype bfloat16 or --dtype float32",
    "bfloat16": "try --dtype float32, and if that fails too, the weights or the config are damaged",
    "float32": "there is no wider dtype, so the weights or the config are damaged",
}


def room_to_generate(config: ModelConfig, prompts: Sequence[Sequence[int]]) -> int:
    """Checks the prompts, and returns how many more tokens fit in the model's context."""
    for prompt in prompts:
        if not prompt:
            raise RunnerError("the prompt is empty")
        if len(prompt) >= config.context:
            raise RunnerError(
                f"the prompt has {len(prompt)} tokens, and the model's context of "
                f"{config.context} must hold it and the answer"
            )
        if max(prompt) >= config.vocab_size:
            raise RunnerError(
                f"the tokenizer gave token {max(prompt)}, but the model has {config.vocab_size}"
            )
    return config.context - max(map(len, prompts))


class Engine:
    """A decode step keeps all its state on the device, so a GPU replays it as one graph."""

    def __init__(
        self,
        model: Decoder,
        arrays: Arrays,
        ranks: Ranks,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        sampling: Sampling,
    ) -> None:
        self._model, self._arrays, self._ranks = model, arrays, ranks
        self._prompts, self._max_tokens = prompts, max_tokens
        config, batch = model.config, len(prompts)

        # Nothing is ever freed, so each sequence gets a run of pages, and its next slot is its last
        # plus one. A server would deal pages from a free list and fill `slots` for each step.
        self.positions = max(map(len, prompts)) + max_tokens
        pages = -(-self.positions // PAGE_SIZE)
        self._first_slots = np.arange(batch) * pages * PAGE_SIZE
        self.state = model.new_state(arrays, Capacity(batch, self.positions, batch * pages))

        self._counters = self._array([np.zeros(batch), self._first_slots], "int64")
        self._decode = Decode(
            tokens=arrays.zeros((batch,), "int32"),
            positions=self._counters[0],
            slots=self._counters[1],
            block_table=self._array(np.arange(batch * pages).reshape(batch, pages), "int32"),
            lengths=arrays.zeros((batch,), "int32"),
        )
        self._decode_buffers = self._prefill_buffers = model.new_buffers(arrays, batch)
        self.logits = arrays.zeros((batch, config.vocab_size), model.dtype)
        self._best_logits = arrays.zeros((batch,), model.dtype)

        self._one_int32, self._one_int64 = self._array([1], "int32"), self._array([1], "int64")
        self._sampler = Sampler(arrays, prompts, config.vocab_size, sampling)
        self._results = self._decode.tokens, self._best_logits
        self._decode_loop = arrays.loop(self.decode_step, self._results)

    def generate(
        self, end_tokens: Set[int] = frozenset(), stopped: Container[int] = ()
    ) -> Iterator[dict[int, int]]:
        """Yields, step by step, the new token of each sequence that has not ended before.

        Between steps, the caller may end a sequence by adding it to `stopped`.
        """
        self.prefill()
        yield from self.decode(self._max_tokens, end_tokens, stopped)

    def decode(
        self, max_tokens: int, end_tokens: Set[int], stopped: Container[int]
    ) -> Iterator[dict[int, int]]:
        """The steps of `generate`, once the answers have begun."""
        first = [result.tolist() for result in self._results]
        running = list(range(len(self._prompts)))
        steps = itertools.chain([first], self._decode_loop(max_tokens - 1))
        for index, (tokens, best_logits) in enumerate(steps):
            if not all(math.isfinite(best_logits[sequence]) for sequence in running):
                remedy = _REMEDIES[self._model.dtype]
                raise RunnerError(f"the logits of token {index + 1} are not finite: {remedy}")
            yield {sequence: tokens[sequence] for sequence in running}
            running = [
                row for row in running if tokens[row] not in end_tokens and row not in stopped
            ]
            if not running:
                break
        ops.check_errors(self._ranks.device)

    def prefill(self) -> None:
        """Fills the cache from the prompts and samples each sequence's first token."""
        for sequence, prompt in enumerate(self._prompts):
            self.feed(sequence, prompt, 0, len(prompt))
        self.begin_answers(self._prompts)

    def feed(self, sequence: int, prompt: Sequence[int], cached: int, length: int) -> None:
        """Adds `prompt[cached:length]` to the cache. The prompt's last token gives the logits."""
        chunk, row = self._arrays.prefill_chunk, slice(sequence, sequence + 1)
        for start in range(cached, length, chunk):
            end = min(start + chunk, length)
            positions = np.arange(start, end)
            step = Prefill(
                tokens=self._array(prompt[start:end], "int32"),
                positions=self._array(positions, "int64"),
                slots=self._array(self._first_slots[sequence] + positions, "int64"),
                block_table=self._decode.block_table[row],
                query_offsets=self._array([0, end - start], "int32"),
                key_offsets=self._array([0, end], "int32"),
                length=end,
                sequence=sequence,
            )
            if self._prefill_buffers.tokens != end - start:
                self._prefill_buffers = self._model.new_buffers(self._arrays, end - start)
            logits = self.logits[row] if end == len(prompt) else None
            self._model.forward(step, self._prefill_buffers, self.state, logits)

    def begin_answers(self, prompts: Sequence[Sequence[int]]) -> None:
        """Samples the first token after each prompt, all of which have been fed."""
        self._prefill_buffers = self._decode_buffers  # Frees the prompts' activations.
        lengths = np.array([len(prompt) for prompt in prompts])
        self._arrays.write(self._decode.lengths, lengths)
        self._arrays.write(self._counters, [lengths - 1, self._first_slots + lengths - 1])
        self._sampler.set_prompts(prompts)
        self._sample(is_first=True)

    def cached_lengths(self) -> list[int]:
        """How many tokens of each sequence have been through the model, by the latest step."""
        return list(self._decode.lengths.tolist())

    def decode_step(self) -> None:
        """Runs each sequence's latest token through the model and samples the next."""
        ops.add(self._counters, self._one_int64, self._counters)
        ops.add(self._decode.lengths, self._one_int32, self._decode.lengths)
        self._model.forward(self._decode, self._decode_buffers, self.state, self.logits)
        self._sample(is_first=False)

    def _sample(self, *, is_first: bool) -> None:
        # The sampler returns a token even for a row of NaN, so `decode` checks these maxima.
        self._arrays.row_maxima(self.logits, self._best_logits)
        # The position is the random stream's offset: it differs at every step of a sequence.
        self._sampler(self.logits, self._decode.positions, self._decode.tokens, is_first=is_first)
        # Ranks on unlike processors may round differently, and must not part ways.
        self._ranks.broadcast(self._decode.tokens)

    def _array(self, values: ArrayLike, dtype: str) -> Array:
        return upload(self._arrays, values, dtype)
