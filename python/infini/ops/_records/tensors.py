"""Sets of dtypes, by name, and tensors that records of every family need."""

from collections.abc import Sequence

import torch

FLOATS = ("float32", "float16", "bfloat16")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
ALL_DTYPES = (
    *(*FLOATS, "float64", "float8_e4m3fn", "float8_e5m2"),
    *(*INTEGERS, "bool", "complex64", "complex128"),
)


def poisoned(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An output: NaN, or -1 as an integer."""
    width = torch.empty(0, dtype=dtype).element_size()
    return torch.full((*shape, width), 0xFF, dtype=torch.uint8).view(dtype)[..., 0]
