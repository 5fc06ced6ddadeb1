"""Memory for the runner. The operators own none, so it comes from NumPy or from PyTorch."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import ml_dtypes  # noqa: F401  (Teaches NumPy bfloat16.)
import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = Any  # A NumPy array or a torch tensor: both slice and reshape alike.

# Runs a step the given number of times, and yields the results that each one leaves, as lists.
Loop: TypeAlias = Callable[[int], Iterator[list[Any]]]

_CACHE_LINE_BYTES = 64


class Arrays(Protocol):
    device: str
    prefill_chunk: int  # How many tokens of a prompt go through the model at once.

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    def free_bytes(self) -> int:
        """An upper bound on what can still be allocated."""

    def write(self, out: Array, values: ArrayLike) -> None:
        """Copies host values in, converting their dtype."""

    def read(self, array: Array) -> NDArray[Any]:
        """Copies an array to the host."""

    def fill_normal(self, out: Array, mean: float, deviation: float, seed: int) -> None: ...

    def row_maxima(self, matrix: Array, out: Array) -> None:
        """The largest value of each row, or NaN if the row has one."""

    def loop(self, step: Callable[[], None], results: Sequence[Array]) -> Loop:
        """Prepares to repeat `step`, which writes `results`. Preparing may run it."""


def eager_loop(step: Callable[[], None], results: Sequence[Array]) -> Loop:
    def loop(count: int) -> Iterator[list[Any]]:
        for _ in range(count):
            step()
            yield [result.tolist() for result in results]

    return loop


def host_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class NumpyArrays:
    device = "cpu"
    prefill_chunk = 512

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        # NumPy aligns to 16 bytes only, and then every 64-byte load straddles two cache lines.
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = np.zeros(size + _CACHE_LINE_BYTES, np.uint8)
        start = -memory.ctypes.data % _CACHE_LINE_BYTES
        return memory[start : start + size].view(dtype).reshape(shape)

    def free_bytes(self) -> int:
        return host_memory_bytes()

    def write(self, out: Array, values: ArrayLike) -> None:
        out[...] = values

    def read(self, array: Array) -> NDArray[Any]:
        return np.array(array)

    def fill_normal(self, out: Array, mean: float, deviation: float, seed: int) -> None:
        # Drawing billions of values takes minutes, so each row is a window on one short draw.
        rows = out.reshape(-1, out.shape[-1])
        count, width = rows.shape
        draw = np.random.default_rng(seed).normal(mean, deviation, count + width - 1)
        rows[...] = np.lib.stride_tricks.sliding_window_view(draw.astype(out.dtype), width)

    def row_maxima(self, matrix: Array, out: Array) -> None:
        out[...] = np.maximum.reduce(matrix, axis=1, dtype=np.float32)  # Only fp32 is vectorized.

    def loop(self, step: Callable[[], None], results: Sequence[Array]) -> Loop:
        return eager_loop(step, results)


def upload(arrays: Arrays, values: ArrayLike, dtype: str) -> Array:
    array = arrays.zeros(np.shape(values), dtype)
    arrays.write(array, np.asarray(values, dtype))
    return array


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def require_room(arrays: Arrays, size_bytes: int, what: str) -> None:
    """Fails now, where the system might otherwise kill the process later."""
    if size_bytes > (free := arrays.free_bytes()):
        raise MemoryError(f"{size_bytes / 1e9:.1f} GB needed for {what}, {free / 1e9:.1f} GB there")


def allocate(arrays: Arrays, layouts: Sequence[Layout], what: str) -> list[Array]:
    """Zeros of each layout, if there is room for them all."""
    require_room(arrays, sum(layout.size_bytes for layout in layouts), what)
    # Arrays of one layout share an allocation, large enough for the system to use huge pages.
    stacks = {
        layout: iter(arrays.zeros((count, *layout.shape), layout.dtype))
        for layout, count in Counter(layouts).items()
    }
    return [next(stacks[layout]) for layout in layouts]
