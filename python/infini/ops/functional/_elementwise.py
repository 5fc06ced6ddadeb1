"""Element-wise operators and copies."""

import numbers
from collections.abc import Sequence

from infini.ops._frameworks import Array, DType, framework_of
from infini.ops.errors import ArgumentError, ArgumentTypeError
from infini.ops.functional._outputs import broadcast, change, compute, shape_of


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


def silu_and_mul(input: Array) -> Array:
    """`[..., 2d]` to `[..., d]`: `silu(input[..., :d]) * input[..., d:]`, as in vLLM."""
    shape = shape_of(input)
    return compute("silu_and_mul", input, (*shape[:-1], *[size // 2 for size in shape[-1:]]), input)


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
