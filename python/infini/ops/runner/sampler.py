"""From logits to tokens, in the order of transformers. A decode step reads nothing back."""

from collections.abc import Sequence, Set
from functools import cache

import numpy as np

from infini import ops
from infini.ops.runner.checkpoint import Sampling
from infini.ops.runner.devices import Array, Arrays, upload
from infini.ops.runner.errors import RunnerError

# Added to a logit, this rules its token out. Unlike infinity, it gives 0 when multiplied by 0.
_RULED_OUT = -3e38


def _move(logits: Array, scores: Array) -> None:
    """As in transformers, the stages work in fp32. All share `scores`, so only the first copies."""
    if logits is not scores:
        ops.cast(logits, scores)


class RepetitionPenalty:
    """The tokens that each sequence has had. The penalized logits go to the fp32 `scores`."""

    def __init__(
        self,
        arrays: Arrays,
        prompts: Sequence[Sequence[int]],
        vocab_size: int,
        penalty: float,
        frequency: float = 0,
        presence: float = 0,
        scores: Array | None = None,
    ) -> None:
        shape = len(prompts), vocab_size
        self._arrays = arrays
        self._prompt_mask = arrays.zeros(shape, "bool")
        self._output_counts = arrays.zeros(shape, "int32")
        self._penalties = [upload(arrays, [x], "float32") for x in (penalty, frequency, presence)]
        self._scores = arrays.zeros(shape, "float32") if scores is None else scores
        self.set_prompts(prompts)

    def set_prompts(self, prompts: Sequence[Sequence[int]]) -> None:
        in_prompt = np.zeros(self._prompt_mask.shape, bool)
        for row, prompt in zip(in_prompt, prompts, strict=True):
            row[list(prompt)] = True
        self._arrays.write(self._prompt_mask, in_prompt)

    def forget_outputs(self) -> None:
        ops.fill(self._output_counts, 0, self._output_counts)

    def __call__(self, logits: Array, last_tokens: Array | None) -> Array:
        _move(logits, self._scores)
        repetition, frequency, presence = self._penalties
        ops.apply_penalties(
            self._scores,
            self._prompt_mask,
            self._output_counts,
            repetition,
            frequency,
            presence,
            last_tokens,
        )
        return self._scores


class _TokenRules:
    """Biases, tokens that are suppressed, and end tokens that must wait for a minimum length."""

    def __init__(self, arrays: Arrays, scores: Array, sampling: Sampling) -> None:
        batch, vocab_size = scores.shape

        def known(tokens: Set[int]) -> list[int]:
            return sorted(token for token in tokens if 0 <= token < vocab_size)

        bias = np.zeros(vocab_size, np.float32)
        for token, value in sampling.token_biases:
            if token >= vocab_size:
                raise RunnerError(
                    f"sequence_bias has token {token}, but the model has {vocab_size}"
                )
            bias[token] = value
        bias[known(sampling.suppressed)] = -np.inf
        self._bias = upload(arrays, bias, "float32")
        bias[known(sampling.suppressed_first)] = -np.inf
        self._first_bias = upload(arrays, bias, "float32")

        self._arrays, self._scores, self._sampling = arrays, scores, sampling
        self._end_scores = [self._scores[:, token] for token in known(sampling.delayed)]
        self._tokens_owed = arrays.zeros((batch,), "float32")
        self._minus_one = upload(arrays, [-1], "float32")

    def set_prompts(self, prompts: Sequence[Sequence[int]]) -> None:
        sampling = self._sampling
        owed = [max(sampling.min_new_tokens, sampling.min_length - len(p)) for p in prompts]
        self._arrays.write(self._tokens_owed, owed)

    def __call__(self, logits: Array, is_first: bool) -> Array:
        _move(logits, self._scores)
        ops.add(self._scores, self._first_bias if is_first else self._bias, self._scores)
        if self._end_scores:
            for scores in self._end_scores:
                ops.add(scores, self._tokens_owed, _RULED_OUT, scores)
            ops.add(self._tokens_owed, self._minus_one, self._tokens_owed)
            ops.relu(self._tokens_owed, self._tokens_owed)
        return self._scores


class _Nucleus:
    """Rules out what top-k and top-p drop, for a min-p that is to come after them.

    The sampling operator applies min-p first, as vLLM does, and top-p then keeps fewer tokens.
    """

    def __init__(self, arrays: Arrays, scores: Array) -> None:
        self._scores = scores
        self._mask = arrays.zeros(scores.shape, "float32")
        self._one = upload(arrays, [1], "float32")

    def __call__(self, logits: Array, top_k: Array, top_p: Array, temperature: Array) -> Array:
        _move(logits, self._scores)
        ops.sampling_probs(self._scores, top_k, top_p, None, temperature, self._mask)
        # These leave 1 where the probability is 0. Any other is large enough to leave 0.
        ops.add(self._one, self._mask, _RULED_OUT, self._mask)
        ops.relu(self._mask, self._mask)
        ops.add(self._scores, self._mask, _RULED_OUT, self._scores)
        return self._scores


class Sampler:
    """Each stage before the draw exists only if the settings call for it."""

    def __init__(
        self, arrays: Arrays, prompts: Sequence[Sequence[int]], vocab_size: int, sampling: Sampling
    ) -> None:
        self._top_k = upload(arrays, [sampling.top_k], "int32")
        self._top_p = upload(arrays, [sampling.top_p], "float32")
        self._min_p = upload(arrays, [sampling.min_p], "float32") if sampling.min_p else None
        self._temperature = upload(arrays, [sampling.temperature], "float32")
        self._seed = upload(arrays, [sampling.seed], "int64")

        self._rules = self._penalty = self._nucleus = None
        scores = cache(lambda: arrays.zeros((len(prompts), vocab_size), "float32"))
        if sampling.has_token_rules:
            self._rules = _TokenRules(arrays, scores(), sampling)
        if sampling.penalties != Sampling().penalties:
            self._penalty = RepetitionPenalty(
                arrays, prompts, vocab_size, *sampling.penalties, scores=scores()
            )
        if sampling.min_p and sampling.top_p < 1:
            self._nucleus = _Nucleus(arrays, scores())

    def set_prompts(self, prompts: Sequence[Sequence[int]]) -> None:
        """Begins new answers."""
        if self._rules:
            self._rules.set_prompts(prompts)
        if self._penalty:
            self._penalty.set_prompts(prompts)
            self._penalty.forget_outputs()

    def __call__(self, logits: Array, offsets: Array, tokens: Array, *, is_first: bool) -> None:
        """Replaces each answer's latest token by its next. `offsets` must differ at every step."""
        top_p = self._top_p
        if self._rules:
            logits = self._rules(logits, is_first)
        if self._penalty:
            logits = self._penalty(logits, None if is_first else tokens)
        if self._nucleus:
            logits, top_p = self._nucleus(logits, self._top_k, top_p, self._temperature), None
        ops.top_k_top_p_sample_infinilm(
            logits, self._top_k, top_p, self._min_p, self._temperature, self._seed, offsets, tokens
        )
