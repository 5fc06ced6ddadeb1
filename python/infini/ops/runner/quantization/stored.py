"""What the schemes of quantized checkpoints share: cutting tensors, joining them and packing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from infini import ops
from infini.ops.runner.checkpoint import FLOATS, Expectations, Expected, Tensors
from infini.ops.runner.devices import Array, Arrays, upload
from infini.ops.runner.devices.ranks import Share
from infini.ops.runner.errors import RunnerError
from infini.ops.runner.quantization.scheme import Matrix, Region, new_packed

Host: TypeAlias = NDArray[Any]


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def cut(region: Region, share: Share, unit: int, what: str) -> slice:
    """The entries that hold `share`, where each has `unit` weights and cannot be divided."""
    start, stop = share.held.start, share.held.stop
    if start % unit or (stop % unit and stop != share.whole):
        raise RunnerError(
            f"{region.module} cannot be cut at {start if start % unit else stop}, "
            f"inside a {what} of {unit} weights: use another number of ranks"
        )
    return slice(start // unit, ceil_div(stop, unit))


def require_columns(region: Region, unit: int) -> None:
    if region.columns.whole % unit:
        raise RunnerError(
            f"{region.module} must have a multiple of {unit} inputs in its quantized format, "
            f"got {region.columns.whole}"
        )
    cut(region, region.columns, unit, "block")


class Span(NamedTuple):
    """The rows and columns that share a scale. 0 is all of them."""

    rows: int
    columns: int

    def shape(self, region: Region) -> tuple[int, int]:
        n, k = region.whole_shape
        return ceil_div(n, self.rows or n), ceil_div(k, self.columns or k)

    def expected(self, region: Region, dtypes: tuple[str, ...] = FLOATS) -> Expected:
        """Writers differ on whether to keep a dimension that has one scale by definition."""
        rows, columns = self.shape(region)
        if self.columns:
            return Expected((rows, columns), dtypes)
        return Expected((rows, 1), dtypes, ((rows,),) if self.rows else ((1,), ()))

    def by_row(self, region: Region, values: Host, rows: Share) -> Host:
        """`values` with one row for each of `rows`, so that any parts can be joined."""
        blocks = np.array(rows.held) // (self.rows or rows.whole)
        repeated: Host = values.reshape(self.shape(region))[blocks]
        return repeated


PER_TENSOR, PER_ROW = Span(0, 0), Span(1, 0)


@dataclass(frozen=True)
class Part:
    """The arguments of `pack_weight` for one region, on the host, with `N` first in each."""

    source: str
    format: str
    n: int
    weight: Host
    scales: Host
    zeros: Host | None = None
    g_idx: Host | None = None
    global_scale: Host | None = None

    def can_precede(self, other: Part) -> bool:
        ends_inside_a_word = self.zeros is not None and self.n % 8 != 0
        return (
            self.format == other.format
            and not ends_inside_a_word
            and (self.g_idx is None or np.array_equal(self.g_idx, np.asarray(other.g_idx)))
        )


class StoredScheme(ABC):
    @abstractmethod
    def expected(self, region: Region, source: Tensors) -> Expectations: ...

    @abstractmethod
    def read(self, region: Region, source: Tensors) -> Part: ...

    def load(
        self, regions: Sequence[Region], source: Tensors, arrays: Arrays, dtype: str
    ) -> list[Matrix]:
        runs: list[list[Part]] = []
        for region in regions:
            part = self.read(region, source)
            if runs and runs[-1][-1].can_precede(part):
                runs[-1].append(part)
            else:
                runs.append([part])
        return [_pack(run, regions[0].columns.size, arrays) for run in runs]


def _pack(parts: Sequence[Part], k: int, arrays: Arrays) -> Matrix:
    first = parts[0]

    def joined(field: str) -> Array | None:
        if getattr(first, field) is None:
            return None
        tensors = [getattr(part, field) for part in parts]
        return _upload_joined(arrays, tensors, transposed=first.source != "plain")

    g_idx = None if first.g_idx is None else upload(arrays, first.g_idx, "int32")
    packed = new_packed(arrays, first.format, sum(part.n for part in parts), k)
    tensors = joined("weight"), joined("scales"), joined("zeros"), g_idx, joined("global_scale")
    ops.pack_weight(*tensors, first.source, first.format, k, packed)
    return Matrix(packed, first.format)


def _upload_joined(arrays: Arrays, tensors: Sequence[Host], *, transposed: bool) -> Array:
    shape = sum(map(len, tensors)), *tensors[0].shape[1:]
    array = arrays.zeros(shape[::-1] if transposed else shape, tensors[0].dtype.name)
    first = 0
    for tensor in tensors:
        rows = slice(first, first + len(tensor))
        if transposed:
            arrays.write(array[:, rows], tensor.T)
        else:
            arrays.write(array[rows], tensor)
        first = rows.stop
    return array
