"""Choosing tokens."""

import numbers

from infini.ops._frameworks import Array, DType
from infini.ops.errors import ArgumentError
from infini.ops.functional._outputs import change, compute, compute_many, full, is_known, shape_of


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real)


def _fitted(value: int, dtype: DType) -> int:
    """Any `k` beyond the vocabulary means the same, and a seed or an offset is just 64 bits."""
    if dtype == "int32":
        return min(value, 2**31 - 1)
    return value - 2**64 if dtype == "int64" and 2**63 <= value < 2**64 else value


def _as_array(logits: Array, setting: Array | float | None, dtype: DType) -> Array | None:
    """A number becomes an array of one element, on the device of `logits`."""
    if isinstance(setting, numbers.Integral):
        return full(logits, (1,), _fitted(int(setting), dtype), dtype)
    # A fraction is left for the operator to refuse where it wants integers.
    if isinstance(setting, numbers.Real) and dtype == "float32":
        return full(logits, (1,), float(setting), dtype)
    return setting


def argmax(input: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    """The int64 index of the first maximum, as `torch.argmax`."""
    shape = []
    for axis, size in enumerate(shape_of(input)):
        if dim is not None and dim not in (axis, axis - input.ndim):
            shape.append(size)
        elif keepdim:
            shape.append(1)
    return compute("argmax", input, shape, input, dim, keepdim, dtype="int64")


def apply_repetition_penalties(
    logits: Array,
    prompt_mask: Array,
    output_mask: Array,
    repetition_penalties: Array,
    last_tokens: Array | None = None,
) -> Array:
    """Penalizes in place the `[B, V]` logits that either mask has, as in vLLM, and returns them.

    With `last_tokens` `[B]`, each row's token is first set in `output_mask`.
    """
    arguments = logits, prompt_mask, output_mask, repetition_penalties
    if last_tokens is None:
        change("apply_repetition_penalties", [logits], *arguments)
    else:
        change("apply_repetition_penalties", [logits, output_mask], *arguments, last_tokens)
    return logits


def apply_penalties(
    logits: Array,
    prompt_mask: Array | None,
    output_counts: Array,
    repetition: Array | float | None = None,
    frequency: Array | float | None = None,
    presence: Array | float | None = None,
    last_tokens: Array | None = None,
) -> Array:
    """Applies vLLM's three penalties to `[B, V]` logits in place, and returns them.

    Each is a number, or an array with a value for each request. With `last_tokens` `[B]`, each
    row's token is first counted in int32 `output_counts`.
    """
    penalties = [_as_array(logits, x, "float32") for x in (repetition, frequency, presence)]
    changed = [logits] if last_tokens is None else [logits, output_counts]
    change("apply_penalties", changed, logits, prompt_mask, output_counts, *penalties, last_tokens)
    return logits


def apply_token_bitmask(logits: Array, bitmask: Array, indices: Array | None = None) -> Array:
    """Sets the `[B, V]` logits that XGrammar's mask forbids to -inf in place, and returns them.

    Row `i` of the mask acts on row `indices[i]`, by default `i`.
    """
    change("apply_token_bitmask", [logits], logits, bitmask, indices)
    return logits


def top_k_top_p_sampling_from_logits(
    logits: Array,
    top_k: Array | int,
    top_p: Array | float,
    indices: Array | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    *,
    check_nan: bool = False,
    seed: int | None = None,
    offset: int | None = None,
) -> Array:
    """One token for each row of `[B, V]` logits, as in FlashInfer, with a seed and no generator."""
    top_k, top_p = _as_array(logits, top_k, "int32"), _as_array(logits, top_p, "float32")
    return compute(
        "top_k_top_p_sampling_from_logits",
        logits,
        shape_of(logits if indices is None else indices)[:1],
        *(logits, top_k, top_p, indices, filter_apply_order),
        *(deterministic, check_nan, seed, offset),
        dtype=getattr(indices, "dtype", "int32"),
    )


def top_k_top_p_sample(
    logits: Array,
    k: Array | int | None = None,
    p: Array | float | None = None,
    temperature: Array | float | None = None,
    *,
    seed: Array | int,
    offset: Array | int = 0,
    min_p: Array | float | None = None,
) -> Array:
    """One int32 token for each row of `[B, V]` logits, by `top_k_top_p_sample_infinilm`.

    Each setting is a number, or an array with a value for each request. A temperature of 0 is
    greedy. The same `seed` and `offset` give the same tokens, so advance `offset` between steps.
    """
    settings = [_as_array(logits, k, "int32"), _as_array(logits, p, "float32")]
    if min_p is not None:
        settings.append(_as_array(logits, min_p, "float32"))
    is_plain = min_p is None and temperature is None
    if not (is_plain and _is_number(seed) and _is_number(offset)):
        settings.append(_as_array(logits, temperature, "float32"))
        seed, offset = _as_array(logits, seed, "int64"), _as_array(logits, offset, "int64")
    return compute(
        "top_k_top_p_sample_infinilm",
        logits,
        shape_of(logits)[:1],
        *(logits, *settings, seed, offset),
        dtype="int32",
    )


def sampling_probs(
    logits: Array,
    k: Array | int | None = None,
    p: Array | float | None = None,
    min_p: Array | float | None = None,
    temperature: Array | float | None = None,
) -> Array:
    """The fp32 distribution that `top_k_top_p_sample` draws from, with the same settings."""
    floats = [_as_array(logits, x, "float32") for x in (p, min_p, temperature)]
    arguments = logits, _as_array(logits, k, "int32"), *floats
    return compute("sampling_probs", logits, shape_of(logits), *arguments, dtype="float32")


def top_logprobs(logits: Array, n: int, token_ids: Array | None = None) -> tuple[Array, ...]:
    """The `n` largest fp32 log-probabilities of each row of `[B, V]` logits, and their int32 ids.

    With `token_ids` `[B]`, also those tokens' log-probabilities and their int32 ranks, from 1.
    """
    if is_known(n < 0):
        raise ArgumentError(f"top_logprobs: n must be at least 0, got {n}")
    rows = shape_of(logits)[:1]
    outputs = [((*rows, n), "float32"), ((*rows, n), "int32")]
    if token_ids is None:
        results = compute_many("top_logprobs", logits, outputs, logits, None, after=[None, None])
    else:
        outputs += [(rows, "float32"), (rows, "int32")]
        results = compute_many("top_logprobs", logits, outputs, logits, token_ids)
    return tuple(results)


def chain_speculative_sampling(
    draft_probs: Array | None,
    draft_token_ids: Array,
    target_probs: Array,
    *,
    seed: Array | int,
    offset: Array | int = 0,
) -> tuple[Array, Array]:
    """Each row's kept drafts and one drawn token, padded with -1, and their number, in int32.

    As in FlashInfer, but the number includes the drawn token. With `n` drafts, advance `offset` by
    `n + 1` between steps.
    """
    stream = [_as_array(target_probs, x, "int64") for x in (seed, offset)]
    shape = shape_of(target_probs)
    tokens, counts = compute_many(
        "chain_speculative_sampling",
        target_probs,
        [(shape[:2], "int32"), (shape[:1], "int32")],
        *(draft_probs, draft_token_ids, target_probs, *stream),
    )
    return tokens, counts
