"""Matrix products."""

from collections.abc import Sequence
from typing import Any

from infini.ops._frameworks import Array, DType, framework_of
from infini.ops._packed import packed_row_size
from infini.ops.functional._outputs import broadcast, compute, is_known, shape_of


def linear(
    input: Array, weight: Array, bias: Array | None = None, *, out_dtype: DType = None
) -> Array:
    """`input @ weight.T + bias`, as `torch.nn.functional.linear`. `out_dtype` may be fp32."""
    shape = shape_of(input)[:-1] + shape_of(weight)[:-1]
    return compute("linear", input, shape, input, weight, bias, dtype=out_dtype)


def linear_silu_and_mul(input: Array, weight: Array, bias: Array | None = None) -> Array:
    """`silu_and_mul(linear(input, weight, bias))`, for a `weight` of `[2 * N, K]`."""
    shape = (*shape_of(input)[:-1], *[rows // 2 for rows in shape_of(weight)[:1]])
    return compute("linear_silu_and_mul", input, shape, input, weight, bias)


def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Array:
    """`alpha * op(a) @ op(b) + beta * c`, where `op` transposes on request, as ONNX's `Gemm`."""
    left, right = shape_of(a), shape_of(b)
    rows = left[-1:] if trans_a else left[-2:-1]
    columns = right[-2:-1] if trans_b else right[-1:]
    shape = broadcast(left[:-2], right[:-2]) + rows + columns
    return compute("gemm", a, shape, a, b, c, alpha, beta, int(trans_a), int(trans_b))


def matmul(input: Array, other: Array) -> Array:
    """`input @ other` with vectors and batch broadcast, as `torch.matmul`."""
    left, right = shape_of(input), shape_of(other)
    columns = right[-1:] if len(right) > 1 else ()
    shape = broadcast(left[:-2], right[:-2]) + left[-2:-1] + columns
    return compute("matmul", input, shape, input, other)


def cutlass_scaled_mm(
    a: Array, b: Array, scale_a: Array, scale_b: Array, out_dtype: DType, bias: Array | None = None
) -> Array:
    """`(scale_a * a) @ (scale_b * b) + bias` for int8 or fp8 factors, as in vLLM."""
    out_dtype = framework_of("cutlass_scaled_mm", a).dtype(out_dtype)
    shape = shape_of(a)[:-1] + shape_of(b)[-1:]
    return compute(
        "cutlass_scaled_mm", a, shape, a, b, scale_a, scale_b, bias, out_dtype, dtype=out_dtype
    )


def grouped_mm(
    mat_a: Array,
    mat_b: Array,
    offs: Array,
    bias: Array | None = None,
    scale_a: Array | None = None,
    scale_b: Array | None = None,
    *,
    out_dtype: DType = None,
) -> Array:
    """Each group of rows of `mat_a` times its matrix of `mat_b`, as torch's `grouped_mm`.

    fp8 factors, which come with scales, give bf16 unless `out_dtype` is fp16.
    """
    if out_dtype is None and scale_a is not None:
        out_dtype = "bfloat16"
    shape = shape_of(mat_a)[:-1] + shape_of(mat_b)[-1:]
    arguments = mat_a, mat_b, offs, bias, scale_a, scale_b
    return compute("grouped_mm", mat_a, shape, *arguments, dtype=out_dtype)


def pack_weight(
    weight: Array,
    scales: Array | None = None,
    zeros: Array | None = None,
    g_idx: Array | None = None,
    global_scale: Array | None = None,
    *,
    source: str,
    format: str,
    k: int,
) -> Array:
    """A checkpoint's `[N, k]` weight as the uint8 `[N, row_size]` that `quantized_linear` takes.

    Experts have a leading dimension more.
    """
    *experts, rows, columns = (1, 1, *shape_of(weight))[-max(len(shape_of(weight)), 2) :]
    n = {"gptq": columns, "gptq_v2": columns, "awq": 8 * columns}.get(source, rows)
    device = framework_of("pack_weight", weight).device_of(weight)
    shape = (*experts, n, packed_row_size(format, n, k, device))
    arguments = weight, scales, zeros, g_idx, global_scale, source, format, k
    return compute("pack_weight", weight, shape, *arguments, dtype="uint8")


def quantize_weight(weight: Array, format: str) -> Array:
    """A float `[N, K]` or `[E, N, K]` weight, rounded to `format` and packed."""
    *experts, n, k = (1, 1, *shape_of(weight))[-max(len(shape_of(weight)), 2) :]
    device = framework_of("quantize_weight", weight).device_of(weight)
    shape = (*experts, n, packed_row_size(format, n, k, device))
    return compute("quantize_weight", weight, shape, weight, format, dtype="uint8")


def dequantize(
    packed: Array, indices: Array | None = None, *, format: str, k: int, dtype: DType = "float32"
) -> Array:
    """The `[N, k]` weight that `pack_weight` packed, or the rows of it that `indices` names."""
    rows = shape_of(packed)[:-1] if indices is None else shape_of(indices)
    return compute("dequantize", packed, (*rows, max(k, 0)), packed, indices, format, dtype=dtype)


def quantized_linear(
    input: Array,
    packed: Array,
    bias: Array | None = None,
    offs: Array | None = None,
    *,
    format: str,
    quantize_input: bool = False,
    activation: str = "",
    activation_params: Sequence[float] = (),
) -> Array:
    """`linear` on a weight from `pack_weight`, gated if an `activation` is named."""
    columns = [n // 2 if activation else n for n in shape_of(packed)[-2:-1]]
    options = format, quantize_input, activation, list(activation_params)
    shape = (*shape_of(input)[:-1], *columns)
    return compute("quantized_linear", input, shape, input, packed, bias, offs, *options)


def _along(option: int | Sequence[int], axis: int) -> int:
    """A convolution's option for one spatial dimension."""
    if not isinstance(option, Sequence):
        return option
    return option[min(axis, len(option) - 1)] if option else 1


def _convolved_shape(
    input: Array,
    weight: Array,
    stride: int | Sequence[int],
    padding: str | int | Sequence[int],
    dilation: int | Sequence[int],
    groups: int,
    output_padding: Sequence[int] | None = None,  # Given exactly for a transposed convolution.
) -> tuple[int, ...]:
    sizes, kernel = shape_of(input), shape_of(weight)[2:]
    first = len(sizes) - len(kernel)
    if not kernel or first < 1:
        return sizes
    channels = shape_of(weight)[0] if output_padding is None else shape_of(weight)[1] * groups
    shape = [*sizes[: first - 1], 0 if is_known(sizes[first - 1] == 0) else channels]
    for axis, (size, taps) in enumerate(zip(sizes[first:], kernel, strict=True)):
        step, span = max(_along(stride, axis), 1), _along(dilation, axis) * (taps - 1) + 1
        if isinstance(padding, str):
            zeros = span - 1 if padding == "same" else 0
        else:
            zeros = 2 * _along(padding, axis)
        if output_padding is None:
            shape.append((size + zeros - span) // step + 1)
        else:
            shape.append((size - 1) * step - zeros + span + _along(output_padding, axis))
    return tuple(0 if is_known(size < 0) else size for size in shape)


def convolution(
    input: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array:
    """A convolution over 1, 2 or 3 dimensions, or its transpose, as `torch.convolution`."""
    extra = output_padding if transposed else None
    shape = _convolved_shape(input, weight, stride, padding, dilation, groups, extra)
    options = stride, padding, dilation, transposed, output_padding, groups
    return compute("convolution", input, shape, input, weight, bias, *options)


def _convolve(name: str, input: Array, weight: Array, bias: Array | None, *options: Any) -> Array:
    shape = _convolved_shape(input, weight, *options)
    return compute(name, input, shape, input, weight, bias, *options)


def conv1d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: int | Sequence[int] = 1,
    padding: str | int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Array:
    """The convolution of `[N, C, L]`, as `torch.nn.functional.conv1d`."""
    return _convolve("conv1d", input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: int | Sequence[int] = 1,
    padding: str | int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Array:
    """The convolution of `[N, C, H, W]`, as `torch.nn.functional.conv2d`."""
    return _convolve("conv2d", input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: int | Sequence[int] = 1,
    padding: str | int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Array:
    """The convolution of `[N, C, D, H, W]`, as `torch.nn.functional.conv3d`."""
    return _convolve("conv3d", input, weight, bias, stride, padding, dilation, groups)
