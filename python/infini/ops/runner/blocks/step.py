"""One pass through a model: its tokens, and the memory that it works in."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

from infini import ops
from infini.ops.runner.devices import Array, Arrays

Sizes = TypeVar("Sizes", bound=Hashable)
T = TypeVar("T")


@dataclass(frozen=True)
class Step:
    """The `T` tokens of one pass."""

    tokens: Array  # [T]
    positions: Array  # [T]
    slots: Array  # [T], where each token's key and value go in the cache.
    block_table: Array  # [sequences, pages]


@dataclass(frozen=True)
class Decode(Step):
    """One new token for each sequence."""

    lengths: Array  # [T], the new token included.


@dataclass(frozen=True)
class Prefill(Step):
    """A chunk of one prompt."""

    query_offsets: Array  # 0 and T.
    key_offsets: Array  # 0 and `length`.
    length: int  # This chunk included.
    sequence: int  # Its row in a `Decode`, and so in every recurrent state.


class Buffers:
    """The activations of passes over `tokens` tokens. Only the first such pass allocates."""

    def __init__(self, arrays: Arrays, dtype: str, tokens: int, hidden_size: int) -> None:
        self.arrays, self.dtype, self.tokens = arrays, dtype, tokens
        self._shared: dict[Hashable, Any] = {}
        self.residual = self.new(hidden_size)
        self.hidden = self.new(hidden_size)
        self._zero = arrays.zeros((1,), dtype)

    def new(self, width: int, dtype: str | None = None) -> Array:
        return self.arrays.zeros((self.tokens, width), dtype or self.dtype)

    def scale(self, array: Array, factor: float) -> None:
        if factor != 1:
            ops.add(self._zero, array, factor, array)  # `mul` would round the factor to the dtype.

    def shared(self, make: Callable[["Buffers", Sizes], T], sizes: Sizes) -> T:
        """`make(self, sizes)`, made once for all the blocks of those sizes, which run in turn."""
        key = make, sizes
        if key not in self._shared:
            self._shared[key] = make(self, sizes)
        made: T = self._shared[key]
        return made
