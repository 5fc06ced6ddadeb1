"""A *stack* is a tensor that holds a matrix of every expert, along its first dimension."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infini.ops.runner.checkpoint.source import Expectations, Expected, Tensors
from infini.ops.runner.devices import Array, Arrays


@dataclass(frozen=True)
class StackSlice:
    """`Tensors` in which one matrix of a stack is an ordinary `module`, scales and all.

    The scales of `x.weight` are `x.weight_scale`, and those of a stack called `x` are `x_scale`.
    """

    tensors: Tensors
    stack: str
    count: int
    index: int
    transposed: bool = False  # Whether floats are stored as `[experts, K, N]`.

    @property
    def module(self) -> str:
        return self.stack.removesuffix(".weight")

    def stored(self, expected: Expectations) -> Expectations:
        """What must be stored for the module to have the `expected` tensors."""

        def stacked(each: Expected) -> Expected:
            shape, *others = (
                (self.count, *(shape[::-1] if self.transposed else shape))
                for shape in (each.shape, *each.other_shapes)
            )
            return Expected(shape, each.dtypes, tuple(others))

        return {self._stored_name(name): each and stacked(each) for name, each in expected.items()}

    def has(self, name: str) -> bool:
        return self.tensors.has(self._stored_name(name))

    def read(self, name: str, part: tuple[slice, ...], arrays: Arrays, out: Array) -> None:
        if self.transposed:
            part, out = part[::-1], out.T
        part = (slice(self.index, self.index + 1), *part)
        self.tensors.read(self._stored_name(name), part, arrays, out[None])

    def map(self, name: str) -> NDArray[Any]:
        return np.asarray(self.tensors.map(self._stored_name(name))[self.index])

    def _stored_name(self, name: str) -> str:
        return name.replace(f"{self.module}.weight", self.stack)
