"""What the blocks ask of a method and of a scheme."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeAlias

from infini import ops
from infini.ops.runner.checkpoint import Expectations, Tensors
from infini.ops.runner.devices import Array, Arrays
from infini.ops.runner.devices.ranks import Share

Role: TypeAlias = Literal["projection", "head", "embedding"]


@dataclass(frozen=True)
class Region:
    """The part of a module's `[N, K]` matrix that this rank holds."""

    module: str
    rows: Share
    columns: Share

    @property
    def whole_shape(self) -> tuple[int, int]:
        return self.rows.whole, self.columns.whole


class Matrix(NamedTuple):
    """The operand of one product. Packed or not, its first dimension is `N`."""

    array: Array
    format: str | None  # `None` for floats.
    quantize_input: bool = False  # As llama.cpp does for its formats, but not in fp32.


class Scheme(Protocol):
    """Modules with equal schemes may be joined."""

    @property
    def bits(self) -> int:
        """A weight takes at least these."""

    def expected(self, region: Region, source: Tensors) -> Expectations:
        """The module's tensors, by their names within it."""

    def load(
        self, regions: Sequence[Region], source: Tensors, arrays: Arrays, dtype: str
    ) -> list[Matrix]:
        """Regions with the same columns, joined along `N` into as few matrices as possible."""


class Method(Protocol):
    def scheme(self, module: str, role: Role) -> Scheme | None:
        """`None` for a module that is left unquantized."""


def new_packed(arrays: Arrays, format: str, n: int, k: int) -> Array:
    return arrays.zeros((n, ops.packed_row_size(format, n, k, arrays.device)), "uint8")
