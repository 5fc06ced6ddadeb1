"""Choosing tokens."""

import numbers

from infini.ops._frameworks import Array, DType
from infini.ops.functional._outputs import change, compute, full, shape_of


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real)


def _as_array(logits: Array, setting: Array | float | None, dtype: DType) -> Array | None:
    """A number becomes an array of one element, on the device of `logits`."""
    if isinstance(setting, numbers.Integral):
        return full(logits, (1,), int(setting), dtype)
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
        dtype="int32" if indices is None else indices.dtype,
    )


def top_k_top_p_sample(
    logits: Array,
    k: Array | int | None = None,
    p: Array | float | None = None,
    temperature: Array | float | None = None,
    *,
    seed: Array | int,
    offset: Array | int = 0,
) -> Array:
    """One int32 token for each row of `[B, V]` logits, by `top_k_top_p_sample_infinilm`.

    Each setting is a number, or an array with a value for each request. A temperature of 0 is
    greedy. The same `seed` and `offset` give the same tokens, so advance `offset` between steps.
    """
    settings = [_as_array(logits, k, "int32"), _as_array(logits, p, "float32")]
    if temperature is not None or not (_is_number(seed) and _is_number(offset)):
        settings.append(_as_array(logits, temperature, "float32"))
        seed, offset = _as_array(logits, seed, "int64"), _as_array(logits, offset, "int64")
    return compute(
        "top_k_top_p_sample_infinilm",
        logits,
        shape_of(logits)[:1],
        *(logits, *settings, seed, offset),
        dtype="int32",
    )
