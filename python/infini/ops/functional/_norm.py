"""Norms."""

import math
from collections.abc import Sequence
from typing import Any, overload

from infini.ops._frameworks import Array, DType, framework_of
from infini.ops.errors import ArgumentError
from infini.ops.functional._outputs import (
    FP8,
    SCALE_GROUP,
    change,
    compute,
    compute_quantized,
    is_same_shape,
    shape_of,
)

_FLOAT32_EPSILON = 2.0**-23


@overload
def rms_norm(
    input: Array,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    eps: float | None = None,
) -> Array: ...
@overload
def rms_norm(
    input: Array, weight: Array | None, eps: float = 1e-6, weight_bias: float = 0.0
) -> Array: ...
def rms_norm(input: Array, *arguments: Any, **keywords: Any) -> Array:
    """`input / sqrt(mean(input²) + eps) * weight`, in either of two forms:

    - `rms_norm(input, normalized_shape, weight=None, eps=None)`, as `torch.nn.functional.rms_norm`.
    - `rms_norm(input, weight, eps=1e-6, weight_bias=0)`, over the last dimension, as in vLLM.
    """
    if "normalized_shape" in keywords or (arguments and isinstance(arguments[0], (tuple, list))):
        return _rms_norm_over(input, *arguments, **keywords)
    return _rms_norm(input, *arguments, **keywords)


def _rms_norm(
    input: Array, weight: Array | None, eps: float = 1e-6, weight_bias: float = 0.0
) -> Array:
    options = (eps, weight_bias) if weight_bias else (eps,)
    return compute("rms_norm", input, shape_of(input), input, weight, *options)


def _as_rows(
    function: str, input: Array, normalized_shape: Sequence[int], **parameters: Array | None
) -> list[Array]:
    """`input` and then the `parameters`, each with the normalized dimensions merged into one."""
    shape, row = shape_of(input), tuple(normalized_shape)
    if not row or not is_same_shape(shape[-len(row) :], row):
        raise ArgumentError(
            f"{function}: normalized_shape must be the end of input's shape {list(shape)}, "
            f"got {list(row)}"
        )
    width = math.prod(row)
    merged = [input.reshape(*shape[: -len(row)], width)]
    for name, parameter in parameters.items():
        if parameter is not None and not is_same_shape(shape_of(parameter), row):
            raise ArgumentError(
                f"{function}: {name} must have shape {list(row)}, got {list(shape_of(parameter))}"
            )
        merged.append(None if parameter is None else parameter.reshape(width))
    return merged


def _rms_norm_over(
    input: Array,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    eps: float | None = None,
) -> Array:
    rows, weight = _as_rows("rms_norm", input, normalized_shape, weight=weight)
    out = _rms_norm(rows, weight, _FLOAT32_EPSILON if eps is None else eps)
    return out.reshape(shape_of(input))


def layer_norm(
    input: Array,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    """`(input - mean) / sqrt(variance + eps) * weight + bias`, as in `torch.nn.functional`."""
    rows, weight, bias = _as_rows("layer_norm", input, normalized_shape, weight=weight, bias=bias)
    out = compute("layer_norm", rows, shape_of(rows), rows, weight, bias, eps)
    return out.reshape(shape_of(input))


def rms_norm_gated(
    input: Array,
    gate: Array,
    weight: Array | None = None,
    eps: float = 1e-6,
    activation: str = "silu",
) -> Array:
    """`rms_norm(input) * activation(gate)`, as vLLM's `RMSNormGated` with `norm_before_gate`."""
    return compute("rms_norm_gated", input, shape_of(input), input, gate, weight, eps, activation)


def fused_add_rms_norm(
    input: Array, residual: Array, weight: Array | None, epsilon: float, weight_bias: float = 0.0
) -> tuple[Array, Array]:
    """In place, as in vLLM: `residual += input`, and `input = rms_norm(residual)`. Returns both."""
    change("fused_add_rms_norm", [input, residual], input, residual, weight, epsilon, weight_bias)
    return input, residual


def rms_norm_quant(
    input: Array,
    residual: Array | None = None,
    weight: Array | None = None,
    scale: Array | None = None,
    scale_ub: Array | None = None,
    eps: float = 1e-6,
    weight_bias: float = 0.0,
    use_ue8m0: bool = False,
    *,
    dtype: DType = FP8,
    granularity: str = "token",
    column_major_scales: bool = True,
) -> tuple[Array, Array]:
    """`scaled_quant(rms_norm(input))` in one pass, by `"token"` or by `"group"`.

    A `residual` gains `input` in place, and that sum is what is normalized.
    """
    results = compute_quantized(
        "rms_norm_quant",
        input,
        shape_of(input),
        *(input, residual, weight, scale, scale_ub, eps, weight_bias, use_ue8m0),
        dtype=dtype,
        scale=scale,
        granularity=granularity,
        column_major_scales=column_major_scales,
    )
    if residual is not None:
        framework_of("rms_norm_quant", residual).changed(residual)
    return results


def rms_norm_dynamic_per_token_quant(
    input: Array,
    weight: Array,
    epsilon: float,
    quant_dtype: DType,
    scale_ub: Array | None = None,
    residual: Array | None = None,
) -> tuple[Array, Array]:
    """`rms_norm_quant` by token, as in vLLM."""
    return rms_norm_quant(input, residual, weight, None, scale_ub, epsilon, dtype=quant_dtype)


def rms_norm_per_block_quant(
    input: Array,
    weight: Array,
    epsilon: float,
    quant_dtype: DType,
    group_size: Sequence[int],
    scale_ub: Array | None = None,
    residual: Array | None = None,
    is_scale_transposed: bool = False,
) -> tuple[Array, Array]:
    """`rms_norm_quant` by groups of `[1, 128]`, as in vLLM."""
    if not isinstance(group_size, (list, tuple)) or list(group_size) != [1, SCALE_GROUP]:
        raise ArgumentError(
            f"rms_norm_per_block_quant: group_size must be [1, {SCALE_GROUP}], got {group_size}"
        )
    return rms_norm_quant(
        *(input, residual, weight, None, scale_ub, epsilon),
        dtype=quant_dtype,
        granularity="group",
        column_major_scales=is_scale_transposed,
    )
