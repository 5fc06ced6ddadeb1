"""Norms."""

import math
from collections.abc import Sequence
from typing import Any, overload

from infini.ops._frameworks import Array
from infini.ops.errors import ArgumentError
from infini.ops.functional._outputs import change, compute, full, is_same_shape, shape_of

_FLOAT32_EPSILON = 2.0**-23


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
    if not row or not is_same_shape(shape[-len(row) :], row):
        raise ArgumentError(
            f"rms_norm: normalized_shape must be the end of input's shape {list(shape)}, "
            f"got {list(row)}"
        )
    width = math.prod(row)
    if weight is None:
        weight = full(input, (width,), 1)
    elif is_same_shape(shape_of(weight), row):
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
