"""The arrays that blocks ask for, and reading this rank's share of each from a checkpoint.

Weights are copied and not mapped: several tensors may be joined, and anonymous memory gets huge
pages.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from tqdm import tqdm

from infini.ops.runner.checkpoint import Expectations, Expected, Source
from infini.ops.runner.devices.arrays import Array, Arrays, Layout, allocate, require_room
from infini.ops.runner.devices.ranks import Share
from infini.ops.runner.quantization import Matrix, Region, Scheme


@dataclass(frozen=True)
class Piece:
    """A part of a stored tensor."""

    name: str
    shares: tuple[Share, ...]  # One for each dimension.

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(share.whole for share in self.shares)


class Weight:
    """Pieces joined along their rows. It has an `array` once the model is loaded."""

    array: Array

    def __init__(self, pieces: Sequence[Piece], dtype: str | None) -> None:
        self.pieces, self.dtype = pieces, dtype
        rows = sum(piece.shares[0].size for piece in pieces)
        self.shape = (rows, *(share.size for share in pieces[0].shares[1:]))

    @property
    def matrices(self) -> list[Matrix]:
        return [Matrix(self.array, None)]

    def rows_by_piece(self) -> Iterator[tuple[Piece, Array]]:
        first = 0
        for piece in self.pieces:
            end = first + piece.shares[0].size
            yield piece, self.array[first:end]
            first = end

    def is_in(self, source: Source) -> bool:
        return all(source.has(piece.name) for piece in self.pieces)


class QuantizedWeight:
    """Regions of one scheme, joined along their rows. It has `matrices` once it is loaded."""

    matrices: list[Matrix]

    def __init__(self, scheme: Scheme, regions: Sequence[Region]) -> None:
        self.scheme, self.regions = scheme, regions
        elements = sum(region.rows.size * region.columns.size for region in regions)
        self.least_bytes = elements * scheme.bits // 8

    def expected(self, source: Source) -> Expectations:
        return {
            f"{region.module}.{name}": expected
            for region in self.regions
            for name, expected in self.scheme.expected(region, source).items()
        }

    def is_in(self, source: Source) -> bool:
        return any(map(source.has, self.expected(source)))


class LayerOfExperts(Protocol):
    """Weights that load themselves, since the checkpoint decides their names and layout."""

    @property
    def quantized(self) -> list[Matrix]:
        """Once loaded: the stacks that were to be quantized."""

    def find_in(self, source: Source) -> Expectations:
        """Comes before the other methods."""

    def least_bytes(self, dtype: str) -> int: ...

    def load(self, source: Source, arrays: Arrays, dtype: str) -> None: ...


class Weights:
    """All that the blocks of one model have declared."""

    def __init__(self) -> None:
        self.declared: list[Weight] = []
        self.quantized: list[QuantizedWeight] = []
        self._experts: list[LayerOfExperts] = []
        self._left_to_other_ranks: list[Piece] = []
        self._unused_modules: list[str] = []
        self._ties: list[tuple[Weight | QuantizedWeight, Weight | QuantizedWeight]] = []

    def declare(self, pieces: Sequence[Piece], dtype: str | None = None) -> Weight:
        """The default `dtype` is the model's."""
        self.declared.append(weight := Weight(pieces, dtype))
        return weight

    def declare_quantized(self, scheme: Scheme, regions: Sequence[Region]) -> QuantizedWeight:
        self.quantized.append(weight := QuantizedWeight(scheme, regions))
        return weight

    def declare_experts(self, experts: LayerOfExperts) -> None:
        self._experts.append(experts)

    def quantized_matrices(self) -> list[Matrix]:
        """Those that `--quantize` could not take are among them, in floats."""
        matrices = [matrix for weight in self.quantized for matrix in weight.matrices]
        return matrices + [matrix for layer in self._experts for matrix in layer.quantized]

    def leave_to_another_rank(self, pieces: Sequence[Piece]) -> None:
        """The checkpoint must have these, but this rank does not read them."""
        self._left_to_other_ranks += pieces

    def pass_over(self, module: str) -> None:
        """The checkpoint may have this module, which generating text does not need."""
        self._unused_modules.append(f"{module}.")

    def tie(self, first: Weight | QuantizedWeight, second: Weight | QuantizedWeight) -> None:
        """The two are one array, under either name, unless the checkpoint stores both."""
        self._ties.append((first, second))

    def load(self, source: Source, arrays: Arrays, dtype: str, *, show_progress: bool) -> None:
        stand_ins: dict[Weight | QuantizedWeight, Weight | QuantizedWeight] = {}
        for first, second in self._ties:
            if not second.is_in(source):
                stand_ins[second] = first
            elif not first.is_in(source) and isinstance(second, Weight):
                stand_ins[first] = second
        floats = [weight for weight in self.declared if weight not in stand_ins]
        quantized = [weight for weight in self.quantized if weight not in stand_ins]
        source.check(self._expected(floats, quantized, source))

        layouts = [Layout(weight.shape, weight.dtype or dtype) for weight in floats]
        size_bytes = sum(layout.size_bytes for layout in layouts)
        size_bytes += sum(weight.least_bytes for weight in quantized)
        size_bytes += sum(layer.least_bytes(dtype) for layer in self._experts)
        what = f"the {'quantized' if quantized else dtype} weights"
        require_room(arrays, size_bytes, what)
        with tqdm(
            desc="loading",
            total=size_bytes,
            unit="B",
            unit_scale=True,
            leave=False,
            disable=None if show_progress else True,  # `None` shows it on a terminal only.
        ) as progress:
            for weight, array in zip(floats, allocate(arrays, layouts, what), strict=True):
                weight.array = array
                for piece, rows in weight.rows_by_piece():
                    part = tuple(share.index for share in piece.shares)
                    source.read(piece.name, part, arrays, rows)
                    progress.update(rows.nbytes)
            for each in quantized:
                each.matrices = each.scheme.load(each.regions, source, arrays, dtype)
                progress.update(each.least_bytes)
            for layer in self._experts:
                layer.load(source, arrays, dtype)
                progress.update(layer.least_bytes(dtype))
        for tied, stand_in in stand_ins.items():
            if isinstance(tied, Weight):
                tied.array = stand_in.matrices[0].array
            else:
                tied.matrices = stand_in.matrices

    def _expected(
        self, floats: Sequence[Weight], quantized: Sequence[QuantizedWeight], source: Source
    ) -> Expectations:
        expected: Expectations = dict.fromkeys(self._unused_modules)
        for weight in quantized:
            expected |= weight.expected(source)
        for layer in self._experts:
            expected |= layer.find_in(source)
        pieces = [piece for weight in floats for piece in weight.pieces] + self._left_to_other_ranks
        return expected | {piece.name: Expected(piece.stored_shape) for piece in pieces}
