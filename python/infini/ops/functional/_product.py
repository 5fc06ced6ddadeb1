"""Matrix products."""

from infini.ops._frameworks import Array, DType, framework_of
from infini.ops.functional._outputs import broadcast, compute, shape_of


def linear(input: Array, weight: Array, bias: Array | None = None) -> Array:
    """`input @ weight.T + bias`, as `torch.nn.functional.linear`."""
    return compute(
        "linear", input, shape_of(input)[:-1] + shape_of(weight)[:-1], input, weight, bias
    )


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
    """`(scale_a * a) @ (scale_b * b) + bias` for int8 `a` and column-major `b`, as in vLLM."""
    out_dtype = framework_of("cutlass_scaled_mm", a).dtype(out_dtype)
    shape = shape_of(a)[:-1] + shape_of(b)[-1:]
    return compute(
        "cutlass_scaled_mm", a, shape, a, b, scale_a, scale_b, bias, out_dtype, dtype=out_dtype
    )
