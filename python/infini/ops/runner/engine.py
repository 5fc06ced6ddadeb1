"""Generation for a fixed batch: pages, prefill, then decode steps that feed themselves."""

import itertools
import math
from collections.abc import Iterator, Sequence, Set

import numpy as np
from numpy.typing import ArrayLike

from infini import ops
from infini.ops.runner.blocks import Decoder, ModelConfig
from infini.ops.runner.blocks.state import PAGE_SIZE, Capacity
from infini.ops.runner.blocks.step import Decode, Prefill
from infini.ops.runner.checkpoint import Sampling
from infini.ops.runner.devices import Array, Arrays, Ranks, upload
from infini.ops.runner.errors import RunnerError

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


class RepetitionPenalty:
    """The tokens that each sequence has had. As in transformers, the penalty is applied in fp32."""

    def __init__(
        self, arrays: Arrays, prompts: Sequence[Sequence[int]], vocab_size: int, penalty: float
    ) -> None:
        shape = len(prompts), vocab_size
        in_prompt = np.zeros(shape, bool)
        for row, prompt in zip(in_prompt, prompts, strict=True):
            row[list(prompt)] = True
        self._prompt_mask = upload(arrays, in_prompt, "bool")
        self._output_mask = arrays.zeros(shape, "bool")
        self._penalties = upload(arrays, [penalty] * len(prompts), "float32")
        self._penalized = arrays.zeros(shape, "float32")

    def forget_outputs(self) -> None:
        ops.fill(self._output_mask, False, self._output_mask)

    def __call__(self, logits: Array, last_tokens: Array) -> Array:
        ops.cast(logits, self._penalized)
        ops.apply_repetition_penalties(
            self._penalized, self._prompt_mask, self._output_mask, self._penalties, last_tokens
        )
        return self._penalized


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
        positions = max(map(len, prompts)) + max_tokens
        pages = -(-positions // PAGE_SIZE)
        self._first_slots = np.arange(batch) * pages * PAGE_SIZE
        self._state = model.new_state(arrays, Capacity(batch, positions, batch * pages))

        self._counters = self._array([np.zeros(batch), self._first_slots], "int64")
        self._decode = Decode(
            tokens=arrays.zeros((batch,), "int32"),
            positions=self._counters[0],
            slots=self._counters[1],
            block_table=self._array(np.arange(batch * pages).reshape(batch, pages), "int32"),
            lengths=arrays.zeros((batch,), "int32"),
        )
        self._decode_buffers = model.new_buffers(arrays, batch)
        self.logits = arrays.zeros((batch, config.vocab_size), model.dtype)
        self._best_logits = arrays.zeros((batch,), model.dtype)

        self._one_int32, self._one_int64 = self._array([1], "int32"), self._array([1], "int64")
        self._top_k = self._array([sampling.top_k], "int32")
        self._top_p = self._array([sampling.top_p], "float32")
        self._temperature = self._array([sampling.temperature], "float32")
        self._seed = self._array([sampling.seed], "int64")
        self._penalty = None
        if (penalty := sampling.repetition_penalty) != 1:
            self._penalty = RepetitionPenalty(arrays, prompts, config.vocab_size, penalty)
        self._results = self._decode.tokens, self._best_logits
        self._decode_loop = arrays.loop(self.decode_step, self._results)

    def generate(self, end_tokens: Set[int] = frozenset()) -> Iterator[dict[int, int]]:
        """Yields, step by step, the new token of each sequence that has not ended before."""
        self.prefill()
        first = [result.tolist() for result in self._results]
        running = list(range(len(self._prompts)))
        steps = itertools.chain([first], self._decode_loop(self._max_tokens - 1))
        for index, (tokens, best_logits) in enumerate(steps):
            if not all(math.isfinite(best_logits[sequence]) for sequence in running):
                remedy = _REMEDIES[self._model.dtype]
                raise RunnerError(f"the logits of token {index + 1} are not finite: {remedy}")
            yield {sequence: tokens[sequence] for sequence in running}
            running = [sequence for sequence in running if tokens[sequence] not in end_tokens]
            if not running:
                break
        ops.check_errors(self._ranks.device)

    def prefill(self) -> None:
        """Fills the cache from the prompts and samples each sequence's first token."""
        chunk = self._arrays.prefill_chunk
        buffers = self._decode_buffers
        for sequence, prompt in enumerate(self._prompts):
            row = slice(sequence, sequence + 1)
            for start in range(0, len(prompt), chunk):
                end = min(start + chunk, len(prompt))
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
                if buffers.tokens != end - start:
                    buffers = self._model.new_buffers(self._arrays, end - start)
                logits = self.logits[row] if end == len(prompt) else None
                self._model.forward(step, buffers, self._state, logits)

        lengths = np.array([len(prompt) for prompt in self._prompts])
        self._arrays.write(self._decode.lengths, lengths)
        self._arrays.write(self._counters, [lengths - 1, self._first_slots + lengths - 1])
        self._arrays.write(self._decode.tokens, [prompt[-1] for prompt in self._prompts])
        if self._penalty:
            self._penalty.forget_outputs()
        self._sample()

    def decode_step(self) -> None:
        """Runs each sequence's latest token through the model and samples the next."""
        ops.add(self._counters, self._one_int64, self._counters)
        ops.add(self._decode.lengths, self._one_int32, self._decode.lengths)
        self._model.forward(self._decode, self._decode_buffers, self._state, self.logits)
        self._sample()

    def _sample(self) -> None:
        # The sampler returns a token even for a row of NaN, so `generate` checks these maxima.
        self._arrays.row_maxima(self.logits, self._best_logits)
        logits = self._penalty(self.logits, self._decode.tokens) if self._penalty else self.logits
        # The position is the random stream's offset: it differs at every step of a sequence.
        ops.top_k_top_p_sample_infinilm(
            logits,
            self._top_k,
            self._top_p,
            self._temperature,
            self._seed,
            self._decode.positions,
            self._decode.tokens,
        )
        # Ranks on unlike processors may round differently, and must not part ways.
        self._ranks.broadcast(self._decode.tokens)

    def _array(self, values: ArrayLike, dtype: str) -> Array:
        return upload(self._arrays, values, dtype)
