"""Element-wise operators and copies."""

import numbers
from collections.abc import Sequence

from infini.ops._frameworks import Array, DType, framework_of
from infini.ops.errors import ArgumentError, ArgumentTypeError
from infini.ops.functional._outputs import (
    FP8,
    broadcast,
    change,
    compute,
    compute_quantized,
    require_scale_group,
    shape_of,
)


def _shape_of_pair(operator: str, input: Array, other: Array) -> tuple[int, ...]:
    # Only the PyTorch backend takes a number, and a call must not depend on whether it is built.
    if isinstance(other, numbers.Number):
        raise ArgumentTypeError(f"{operator}: other must be an array, got {other!r}")
    return broadcast(shape_of(input), shape_of(other))


def add(input: Array, other: Array, *, alpha: float = 1) -> Array:
    """`input + alpha * other`, as `torch.add` on two tensors."""
    return compute("add", input, _shape_of_pair("add", input, other), input, other, alpha)


def mul(input: Array, other: Array) -> Array:
    """`input * other`, as `torch.mul` on two tensors."""
    return compute("mul", input, _shape_of_pair("mul", input, other), input, other)


def _activation(operator: str, input: Array, inplace: bool) -> Array:
    if not inplace:
        return compute(operator, input, shape_of(input), input)
    change(operator, [input], input, input)
    return input


def relu(input: Array, inplace: bool = False) -> Array:
    """`max(input, 0)`, as `torch.nn.functional.relu`."""
    return _activation("relu", input, inplace)


def silu(input: Array, inplace: bool = False) -> Array:
    """`input * sigmoid(input)`, as `torch.nn.functional.silu`."""
    return _activation("silu", input, inplace)


def sigmoid(input: Array) -> Array:
    """`1 / (1 + exp(-input))`, as `torch.sigmoid`."""
    return compute("sigmoid", input, shape_of(input), input)


def gelu(input: Array, approximate: str = "none") -> Array:
    """As `torch.nn.functional.gelu`; `approximate` is `"none"` or `"tanh"`."""
    return compute("gelu", input, shape_of(input), input, approximate)


def _halved(input: Array) -> tuple[int, ...]:
    shape = shape_of(input)
    return (*shape[:-1], *[size // 2 for size in shape[-1:]])


def silu_and_mul(input: Array) -> Array:
    """`[..., 2d]` to `[..., d]`: `silu(input[..., :d]) * input[..., d:]`, as in vLLM."""
    return compute("silu_and_mul", input, _halved(input), input)


def gelu_and_mul(input: Array, approximate: str = "none") -> Array:
    """`[..., 2d]` to `[..., d]`: `gelu(input[..., :d]) * input[..., d:]`, as in vLLM."""
    return compute("gelu_and_mul", input, _halved(input), input, approximate)


def act_and_mul(input: Array, activation: str, activation_params: Sequence[float] = ()) -> Array:
    """`[..., 2d]` to `[..., d]` through any gate; `infini.ops.act_and_mul` lists them."""
    return compute("act_and_mul", input, _halved(input), input, activation, list(activation_params))


def scaled_quant(
    input: Array,
    scale: Array | None = None,
    scale_ub: Array | None = None,
    use_ue8m0: bool = False,
    *,
    dtype: DType = FP8,
    granularity: str = "token",
    column_major_scales: bool = True,
) -> tuple[Array, Array]:
    """`input` in fp8 or int8, and its fp32 scales.

    Without `scale`, one is computed for the `"tensor"`, each `"token"`, or each `"group"` of 128.
    Those of groups are column-major with the rows padded to 4, which products read fastest.
    """
    return compute_quantized(
        "scaled_quant",
        input,
        shape_of(input),
        *(input, scale, scale_ub, use_ue8m0),
        dtype=dtype,
        scale=scale,
        granularity=granularity,
        column_major_scales=column_major_scales,
    )


def scaled_fp8_quant(
    input: Array,
    scale: Array | None = None,
    *,
    scale_ub: Array | None = None,
    use_per_token_if_dynamic: bool = False,
) -> tuple[Array, Array]:
    """`scaled_quant` to fp8 with a scale for the tensor or for each token, as in vLLM."""
    granularity = "token" if use_per_token_if_dynamic else "tensor"
    return scaled_quant(input, scale, scale_ub, granularity=granularity)


def scaled_int8_quant(input: Array, scale: Array | None = None) -> tuple[Array, Array, None]:
    """`scaled_quant` to int8, by token unless `scale` is given, as vLLM's symmetric form.

    Returns the values, their scales, and `None` for the zero points.
    """
    out, scales = scaled_quant(input, scale, dtype="int8")
    return out, scales, None


def per_token_group_quant_fp8(
    x: Array, group_size: int, *, column_major_scales: bool = False, use_ue8m0: bool = False
) -> tuple[Array, Array]:
    """`scaled_quant` to fp8 by groups of 128, as in vLLM."""
    require_scale_group("per_token_group_quant_fp8", group_size)
    return scaled_quant(
        x, use_ue8m0=use_ue8m0, granularity="group", column_major_scales=column_major_scales
    )


def act_and_mul_quant(
    input: Array,
    scale: Array | None = None,
    scale_ub: Array | None = None,
    *,
    activation: str,
    activation_params: Sequence[float] = (),
    use_ue8m0: bool = False,
    dtype: DType = FP8,
    granularity: str = "token",
    column_major_scales: bool = True,
) -> tuple[Array, Array]:
    """`scaled_quant(act_and_mul(input))` in one pass, by `"token"` or by `"group"`."""
    return compute_quantized(
        "act_and_mul_quant",
        input,
        _halved(input),
        *(input, scale, scale_ub, activation, list(activation_params), use_ue8m0),
        dtype=dtype,
        scale=scale,
        granularity=granularity,
        column_major_scales=column_major_scales,
    )


def silu_and_mul_per_block_quant(
    input: Array,
    group_size: int,
    quant_dtype: DType,
    scale_ub: Array | None = None,
    is_scale_transposed: bool = False,
) -> tuple[Array, Array]:
    """`act_and_mul_quant` by groups of 128, as in vLLM."""
    require_scale_group("silu_and_mul_per_block_quant", group_size)
    return act_and_mul_quant(
        input,
        scale_ub=scale_ub,
        activation="silu",
        dtype=quant_dtype,
        granularity="group",
        column_major_scales=is_scale_transposed,
    )


def cast(input: Array, dtype: DType) -> Array:
    """A copy in another dtype, as `Tensor.to(dtype, copy=True)`."""
    return compute("cast", input, shape_of(input), input, dtype=dtype)


def copy(input: Array, src: Array, non_blocking: bool = False) -> Array:
    """`src` in a new array with the shape, dtype and device of `input`, as `aten.copy`."""
    return compute("copy", input, shape_of(input), src, non_blocking)


def fill(input: Array, value: Array | complex) -> Array:
    """A new array like `input` that holds `value` everywhere, as `torch.fill`."""
    return compute("fill", input, shape_of(input), input, value)


def cat(tensors: Sequence[Array], dim: int = 0) -> Array:
    """Joins `tensors` along `dim`, as `torch.cat`."""
    if len(tensors) == 0:
        raise ArgumentError("cat: tensors must not be empty")
    # As in PyTorch, a tensor of shape [0] joins tensors of any shape.
    rank = max([len(shape_of(tensor)) for tensor in tensors])
    shapes = [shape_of(tensor) for tensor in tensors if len(shape_of(tensor)) == rank]
    shape = list(shapes[0])
    if -rank <= dim < rank:
        shape[dim] = sum([each[dim] for each in shapes])
    return compute("cat", tensors[0], shape, list(tensors), dim)


def embedding(
    input: Array,
    weight: Array,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    """`weight[input]`, as `torch.nn.functional.embedding`. `max_norm` changes `weight` in place."""
    shape = shape_of(input) + shape_of(weight)[1:]
    if max_norm is not None:
        framework = framework_of("embedding", weight)
        table = framework.untracked(weight)
        options = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        out = compute("embedding", weight, shape, input, table, *options)
        framework.changed(table)
        if table is weight:
            return out
        # Rows of a parameter are looked up again, so that autograd learns where they came from.
    if padding_idx is not None:
        return compute(
            "embedding", weight, shape, weight, input, padding_idx, scale_grad_by_freq, sparse
        )
    return compute("embedding", weight, shape, weight, input)
