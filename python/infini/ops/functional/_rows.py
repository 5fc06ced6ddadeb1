"""Norms, softmaxes and sampling."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, overload

from infini.ops._frameworks import Array, DType, framework_of
from infini.ops.errors import ArgumentError
from infini.ops.functional._outputs import change, compute, shape_of

_FLOAT32_EPSILON = 2.0**-23


def _full(like: Array, shape: Sequence[int], value: float, dtype: DType = None) -> Array:
    framework = framework_of("fill", like)
    out = framework.empty(like, shape, dtype)
    framework.run("fill", out, value, out)
    return out


@overload
def rms_norm(
    input: Array,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    eps: float | None = None,
) -> Array: ...
@overload
def rms_norm(input: Array, weight: Array, eps: float = 1e-6) -> Array: ...
def rms_norm(input: Array, *arguments: Any, **keywords: Any) -> Array:
    """`input / sqrt(mean(input²) + eps) * weight`, in either of two forms:

    - `rms_norm(input, normalized_shape, weight=None, eps=None)`, as `torch.nn.functional.rms_norm`.
    - `rms_norm(input, weight, eps=1e-6)`, over the last dimension, as in vLLM.
    """
    if "normalized_shape" in keywords or (arguments and isinstance(arguments[0], (tuple, list))):
        return _rms_norm_over(input, *arguments, **keywords)
    return _rms_norm(input, *arguments, **keywords)


def _rms_norm(input: Array, weight: Array, eps: float = 1e-6) -> Array:
    return compute("rms_norm", input, shape_of(input), input, weight, eps)


def _rms_norm_over(
    input: Array,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    eps: float | None = None,
) -> Array:
    shape, row = shape_of(input), tuple(normalized_shape)
    if not row or shape[-len(row) :] != row:
        raise ArgumentError(
            f"rms_norm: normalized_shape must be the end of input's shape {list(shape)}, "
            f"got {list(row)}"
        )
    width = math.prod(row)
    if weight is None:
        weight = _full(input, (width,), 1)
    elif shape_of(weight) == row:
        weight = weight.reshape(width)
    else:
        raise ArgumentError(
            f"rms_norm: weight must have shape {list(row)}, got {list(shape_of(weight))}"
        )
    rows = input.reshape(*shape[: -len(row)], width)
    return _rms_norm(rows, weight, _FLOAT32_EPSILON if eps is None else eps).reshape(shape)


def fused_add_rms_norm(
    input: Array, residual: Array, weight: Array | None, epsilon: float
) -> tuple[Array, Array]:
    """In place, as in vLLM: `residual += input`, and `input = rms_norm(residual)`. Returns both."""
    change("fused_add_rms_norm", [input, residual], input, residual, weight, epsilon)
    return input, residual


def softmax(input: Array, dim: int, dtype: DType = None) -> Array:
    """As `torch.softmax`."""
    dtype = framework_of("softmax", input).dtype(dtype)
    return compute("softmax", input, shape_of(input), input, dim, dtype, dtype=dtype)


def scaled_softmax(input: Array, scale: float) -> Array:
    """`softmax(input * scale)` over the last dimension."""
    return compute("scaled_softmax_infinilm", input, shape_of(input), input, scale)


def causal_softmax(input: Array) -> Array:
    """Softmax of `[..., Q, K]` in which row `i` covers the columns `j <= i + K - Q`."""
    return compute("causal_softmax_infinilm", input, shape_of(input), input)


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
    logits: Array, prompt_mask: Array, output_mask: Array, repetition_penalties: Array
) -> Array:
    """Penalizes in place the `[B, V]` logits that either mask has, as in vLLM, and returns them."""
    arguments = logits, prompt_mask, output_mask, repetition_penalties
    change("apply_repetition_penalties", [logits], *arguments)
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
    if isinstance(top_k, numbers.Integral):
        top_k = _full(logits, (1,), int(top_k), "int32")
    if isinstance(top_p, numbers.Real):
        top_p = _full(logits, (1,), float(top_p), "float32")
    return compute(
        "top_k_top_p_sampling_from_logits",
        logits,
        shape_of(logits if indices is None else indices)[:1],
        *(
            logits,
            top_k,
            top_p,
            indices,
            filter_apply_order,
            deterministic,
            check_nan,
            seed,
            offset,
        ),
        dtype="int32" if indices is None else indices.dtype,
    )
