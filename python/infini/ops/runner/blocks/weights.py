"""The arrays that blocks ask for, and reading this rank's share of each from a checkpoint.

Weights are copied and not mapped: several tensors may be joined, and anonymous memory gets huge
pages.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tqdm import tqdm

from infini.ops.runner.checkpoint import Shapes, Source
from infini.ops.runner.devices.arrays import Array, Arrays, Layout, allocate
from infini.ops.runner.devices.ranks import Share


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

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        rows = sum(piece.shares[0].size for piece in pieces)
        self.shape = (rows, *(share.size for share in pieces[0].shares[1:]))

    def rows_by_piece(self) -> Iterator[tuple[Piece, Array]]:
        first = 0
        for piece in self.pieces:
            end = first + piece.shares[0].size
            yield piece, self.array[first:end]
            first = end

    def is_in(self, source: Source) -> bool:
        return all(source.has(piece.name) for piece in self.pieces)


class Weights:
    """All that the blocks of one model have declared."""

    def __init__(self) -> None:
        self.declared: list[Weight] = []
        self._left_to_other_ranks: list[Piece] = []
        self._ties: list[tuple[Weight, Weight]] = []

    def declare(self, pieces: Sequence[Piece]) -> Weight:
        self.declared.append(weight := Weight(pieces))
        return weight

    def leave_to_another_rank(self, pieces: Sequence[Piece]) -> None:
        """The checkpoint must have these, but this rank does not read them."""
        self._left_to_other_ranks += pieces

    def tie(self, first: Weight, second: Weight) -> None:
        """The two are one array, under either name, unless the checkpoint stores both."""
        self._ties.append((first, second))

    def load(self, source: Source, arrays: Arrays, dtype: str, *, show_progress: bool) -> None:
        stand_ins = {}
        for first, second in self._ties:
            if not second.is_in(source):
                stand_ins[second] = first
            elif not first.is_in(source):
                stand_ins[first] = second
        stored = [weight for weight in self.declared if weight not in stand_ins]
        source.check(self._stored_shapes(stored))

        layouts = [Layout(weight.shape, dtype) for weight in stored]
        allocated = allocate(arrays, layouts, f"the {dtype} weights")
        with tqdm(
            desc="loading",
            total=sum(layout.size_bytes for layout in layouts),
            unit="B",
            unit_scale=True,
            leave=False,
            disable=None if show_progress else True,  # `None` shows it on a terminal only.
        ) as progress:
            for weight, array in zip(stored, allocated, strict=True):
                weight.array = array
                for piece, rows in weight.rows_by_piece():
                    part = tuple(share.index for share in piece.shares)
                    source.read(piece.name, part, arrays, rows)
                    progress.update(rows.nbytes)
        for weight, stand_in in stand_ins.items():
            weight.array = stand_in.array

    def _stored_shapes(self, weights: Sequence[Weight]) -> Shapes:
        pieces = [piece for weight in weights for piece in weight.pieces]
        return {piece.name: piece.stored_shape for piece in pieces + self._left_to_other_ranks}
