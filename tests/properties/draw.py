"""The random choices that a call is made of."""

import math
import os

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import FLOATS

# Mostly small, and now and then around a vector's or a tile's size.
_SIZES = [*range(1, 10), 15, 16, 17, 24, 31, 32, 33, 63, 64, 65, 96, 128, 129, 200, 256, 520, 1025]


def random_examples(test):
    """Runs `test(data=...)` on a few fixed examples, or on `PROPERTY_EXAMPLES` fresh ones."""
    wanted = os.environ.get("PROPERTY_EXAMPLES")
    options = settings(
        max_examples=int(wanted or 8),
        derandomize=not wanted,
        print_blob=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return options(given(data=st.data())(test))


class Draw:
    """Hypothesis picks sizes and options, and can shrink them. It only seeds the elements."""

    def __init__(self, data):
        self._data = data
        torch.default_generator.manual_seed(self.integer(0, 2**16))

    def one_of(self, *choices):
        return choices[self.integer(0, len(choices) - 1)]

    def integer(self, low, high):
        return self._data.draw(st.integers(low, high))

    def flag(self):
        return self._data.draw(st.booleans())

    def maybe(self, value):
        return value if self.flag() else None

    def order(self, count):
        return self._data.draw(st.permutations(range(count)))

    def size(self, most=1025, least=0):
        return self.one_of(*(size for size in (*_SIZES, 0) if least <= size <= most))

    def shape(self, least_rank=0, most_rank=3, elements=4096):
        shape = []
        for _ in range(self.integer(least_rank, most_rank)):
            shape.insert(0, self.size(elements // max(math.prod(shape), 1)))
        return tuple(shape)

    def broadcasting_to(self, shape):
        kept = shape[self.integer(0, len(shape)) :]
        return tuple(self.one_of(size, size, 1) for size in kept)

    def dim(self, rank):
        return self.integer(-max(rank, 1), max(rank, 1) - 1)

    def float_dtype(self, *more):
        return self.one_of(*FLOATS, *more)

    def index_dtype(self):
        return self.one_of(torch.int32, torch.int64)

    def indices(self, shape, limit, least=0):
        return torch.randint(least, limit, shape, dtype=self.index_dtype())

    def values(self, shape, dtype, special=()):
        """Normal numbers or any integers; in some examples a few of them are `special`."""
        if not (dtype.is_floating_point or dtype.is_complex):
            integers = torch.randint(-(2**62), 2**62, shape)
            return integers > 0 if dtype == torch.bool else integers.to(dtype)
        values = torch.randn(shape, dtype=torch.float64)
        if special and self.flag():
            chosen = torch.tensor(special, dtype=torch.float64)[torch.randint(len(special), shape)]
            values = values.where(torch.rand(shape) > self.one_of(0.01, 0.3), chosen)
        return values.to(dtype)


def extremes(dtype):
    if not dtype.is_floating_point:
        return ()
    format_ = torch.finfo(dtype)
    sizes = 0.0, math.inf, format_.max, format_.smallest_normal, 20.0
    return (math.nan, *sizes, *(-size for size in sizes))


def poisoned(shape, dtype):
    """An output: NaN, or -1 as an integer."""
    return torch.full((*shape, dtype.itemsize), 0xFF, dtype=torch.uint8).view(dtype)[..., 0]
