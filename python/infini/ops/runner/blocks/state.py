"""What blocks keep between passes, such as a KV cache. Engines share weights, but not this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from numpy.typing import ArrayLike

from infini.ops.runner.devices.arrays import Array, Arrays, Layout, allocate

PAGE_SIZE = 64


@dataclass(frozen=True)
class Capacity:
    sequences: int
    positions: int  # The most tokens of one sequence.
    pages: int  # Of all the sequences together.


@dataclass(frozen=True)
class StateArray:
    layout: Layout
    initial: Callable[[], ArrayLike] | None = None  # Zeros if there is none.


class Stateful(Protocol):
    def state(self, capacity: Capacity, dtype: str) -> list[StateArray]:
        """The arrays that the block will find under its own key in the `State`."""


State: TypeAlias = dict[Stateful, list[Array]]


def new_state(blocks: Sequence[Stateful], arrays: Arrays, capacity: Capacity, dtype: str) -> State:
    wanted = [(block, entry) for block in blocks for entry in block.state(capacity, dtype)]
    what = f"a cache of {capacity.sequences} x {capacity.positions} tokens"
    allocated = allocate(arrays, [entry.layout for _, entry in wanted], what)
    state: State = {block: [] for block in blocks}
    for (block, entry), array in zip(wanted, allocated, strict=True):
        if entry.initial is not None:
            arrays.write(array, entry.initial())
        state[block].append(array)
    return state
