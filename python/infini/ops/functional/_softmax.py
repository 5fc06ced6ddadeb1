"""Softmaxes."""

from infini.ops._frameworks import Array, DType, framework_of
from infini.ops.functional._outputs import compute, shape_of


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
