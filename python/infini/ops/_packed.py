"""The size of packed weights, which a caller needs before it can allocate them."""

import operator

from infini.ops import _core, _devices
from infini.ops._tracing import assume_constant_result
from infini.ops.errors import ArgumentError, ArgumentTypeError


def packed_row_size(format: str, n: int, k: int, device: object) -> int:
    """The last dimension of the uint8 tensor that holds an `[n, k]` weight in `format`.

    `device` need not be present. To `torch.compile` the result is a constant.
    """
    if not isinstance(format, str):
        raise ArgumentTypeError(f"packed_row_size: format must be a str, got {format!r}")
    return _row_size(format, _size("n", n), _size("k", k), device)


def _size(name: str, value: int) -> int:
    """Also makes a tracer fix a symbolic size."""
    try:
        size = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"packed_row_size: {name} must be an int, got {value!r}") from None
    if not -(2**63) <= size < 2**63:
        raise ArgumentError(f"packed_row_size: {name} must fit 64 bits, got {size}")
    return size


@assume_constant_result
def _row_size(format: str, n: int, k: int, device: object) -> int:
    return _core.packed_row_size(format, n, k, _devices.parse(device)[0])
