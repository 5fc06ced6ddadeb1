"""The random choices that a call is made of."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from infini.ops._records.device import TorchDevice
from infini.ops._records.tensors import FLOATS

T = TypeVar("T")

# Mostly small, and now and then around a vector's or a tile's size.
_SIZES = [*range(1, 10), 15, 16, 17, 24, 31, 32, 33, 63, 64, 65, 96, 128, 129, 200, 256, 520, 1025]


class Draw:
    """Sizes and options come from `integer(low, high)`, so that Hypothesis can shrink them.

    Elements come from PyTorch's global generator, for which `integer` gives only the seed.
    """

    def __init__(self, integer: Callable[[int, int], int], device: TorchDevice) -> None:
        self.integer = integer
        self.device = device  # As `Make.device`.
        torch.default_generator.manual_seed(integer(0, 2**16))

    def one_of(self, *choices: T) -> T:
        return choices[self.integer(0, len(choices) - 1)]

    def flag(self) -> bool:
        return self.one_of(False, True)

    def maybe(self, value: T) -> T | None:
        return value if self.flag() else None

    def order(self, count: int) -> list[int]:
        left = list(range(count))
        return [left.pop(self.integer(0, len(left) - 1)) for _ in range(count)]

    def size(self, most: int = 1025, least: int = 0) -> int:
        return self.one_of(*(size for size in (*_SIZES, 0) if least <= size <= most))

    def shape(
        self, least_rank: int = 0, most_rank: int = 3, elements: int = 4096
    ) -> tuple[int, ...]:
        shape: list[int] = []
        for _ in range(self.integer(least_rank, most_rank)):
            shape.insert(0, self.size(elements // max(math.prod(shape), 1)))
        return tuple(shape)

    def broadcasting_to(self, shape: Sequence[int]) -> tuple[int, ...]:
        kept = shape[self.integer(0, len(shape)) :]
        return tuple(self.one_of(size, size, 1) for size in kept)

    def dim(self, rank: int) -> int:
        return self.integer(-max(rank, 1), max(rank, 1) - 1)

    def dtype(self, names: Sequence[str] = FLOATS) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.one_of(*names))
        return dtype

    def float_dtype(self, *more: torch.dtype) -> torch.dtype:
        return self.one_of(torch.float32, torch.float16, torch.bfloat16, *more)

    def index_dtype(self) -> torch.dtype:
        return self.one_of(torch.int32, torch.int64)

    def indices(self, shape: Sequence[int], limit: int, least: int = 0) -> torch.Tensor:
        return torch.randint(least, limit, shape, dtype=self.index_dtype())

    def values(
        self, shape: Sequence[int], dtype: torch.dtype, special: Sequence[float] = ()
    ) -> torch.Tensor:
        """Normal numbers or any integers; in some examples a few of them are `special`."""
        if not (dtype.is_floating_point or dtype.is_complex):
            integers = torch.randint(-(2**62), 2**62, shape)
            return integers > 0 if dtype == torch.bool else integers.to(dtype)
        values = torch.randn(shape, dtype=torch.float64)
        if special and self.flag():
            chosen = torch.tensor(special, dtype=torch.float64)[torch.randint(len(special), shape)]
            values = values.where(torch.rand(shape) > self.one_of(0.01, 0.3), chosen)
        return values.to(dtype)


def extremes(dtype: torch.dtype) -> tuple[float, ...]:
    if not dtype.is_floating_point:
        return ()
    format_ = torch.finfo(dtype)
    sizes = 0.0, math.inf, format_.max, format_.smallest_normal, 20.0
    return (math.nan, *sizes, *(-size for size in sizes))
