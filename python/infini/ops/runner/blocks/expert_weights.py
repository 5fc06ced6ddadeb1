"""A layer's router and experts, from any of the ways in which checkpoints store them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from infini.ops.runner.blocks.scope import Scope
from infini.ops.runner.checkpoint import Expectations, Expected, StackSlice, Tensors
from infini.ops.runner.devices.arrays import Array, Arrays, Layout
from infini.ops.runner.devices.ranks import Share
from infini.ops.runner.errors import RunnerError
from infini.ops.runner.quantization import UNQUANTIZED, Matrix, Region, Scheme, read_floats


class ExpertNames(NamedTuple):
    """Within a layer. `matrices` are the gate, up and down modules of each expert, or two stacks:
    gate and up as `[experts, 2 * width, hidden]`, and down as `[experts, hidden, width]`."""

    router: str
    experts: str
    matrices: tuple[str, ...]

    @staticmethod
    def of_transformers(router: str, experts: str) -> list[ExpertNames]:
        """Under the names of its modules: one for each matrix, or the stacks that it runs on."""
        layouts = ("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj")
        return [ExpertNames(router, experts, matrices) for matrices in layouts]


class Bank(NamedTuple):
    """Experts of the same formats, stacked for one call."""

    experts: Sequence[int]
    gate_up: Matrix
    down: Matrix


class _Operand(NamedTuple):
    """One expert's gate and up, or its down."""

    scheme: Scheme
    regions: list[Region]
    tensors: Tensors

    @property
    def shape(self) -> tuple[int, int]:
        return sum(region.rows.size for region in self.regions), self.regions[0].columns.size

    def least_bytes(self, dtype: str) -> int:
        if self.scheme is UNQUANTIZED:
            return Layout(self.shape, dtype).size_bytes
        return self.shape[0] * self.shape[1] * self.scheme.bits // 8

    def expected(self) -> Expectations:
        expected: Expectations = {
            f"{region.module}.{name}": each
            for region in self.regions
            for name, each in self.scheme.expected(region, self.tensors).items()
        }
        return self.tensors.stored(expected) if isinstance(self.tensors, StackSlice) else expected

    def load(self, arrays: Arrays, dtype: str) -> Matrix:
        matrix, *others = self.scheme.load(self.regions, self.tensors, arrays, dtype)
        if others:
            raise _cannot_join(self.regions)
        return matrix


def _cannot_join(regions: Sequence[Region]) -> RunnerError:
    gate, up = (region.module for region in regions)
    return RunnerError(f"{gate} and {up} must have one format and column order, as they are joined")


class ExpertWeights:
    """The checkpoint decides among `names`. Once it is loaded there is a `router`, always in
    floats, and one of `banks`, or more if the experts differ in their formats."""

    router: Array
    banks: list[Bank]

    def __init__(
        self, scope: Scope, experts: Share, width: int, names: Sequence[ExpertNames]
    ) -> None:
        self._scope, self._experts, self._names = scope, experts, names
        self._hidden, self._inner = Share.all(scope.config.count("hidden_size")), Share.all(width)
        self._router_shape = experts.whole, self._hidden.size
        scope.weights.declare_experts(self)

    @property
    def quantized(self) -> list[Matrix]:
        if self._are_floats:
            return []
        return [matrix for bank in self.banks for matrix in (bank.gate_up, bank.down)]

    def find_in(self, source: Tensors) -> Expectations:
        names = max(self._names, key=lambda names: self._evidence(names, source))
        experts = [
            [self._operand(names, expert, source, is_down=is_down) for is_down in (False, True)]
            for expert in range(self._experts.whole)
        ]
        self._router_name, self._held = self._router_of(names), experts[self._experts.index]
        self._are_floats = all(each.scheme is UNQUANTIZED for pair in self._held for each in pair)
        expected: Expectations = {self._router_name: Expected(self._router_shape)}
        for gate_up, down in experts:
            expected |= gate_up.expected() | down.expected()
        return expected

    def least_bytes(self, dtype: str) -> int:
        return sum(operand.least_bytes(dtype) for pair in self._held for operand in pair)

    def load(self, source: Tensors, arrays: Arrays, dtype: str) -> None:
        self.router = arrays.zeros(self._router_shape, dtype)
        source.read(self._router_name, (slice(None), slice(None)), arrays, self.router)
        if self._are_floats:
            gate_ups, downs = zip(*self._held, strict=True)
            stacks = (_read_stack(operands, arrays, dtype) for operands in (gate_ups, downs))
            self.banks = [Bank(self._experts.held, *stacks)]
            return
        # A format may depend on the values, so the layer is packed before it is stacked.
        by_formats = defaultdict(list)
        for index, pair in zip(self._experts.held, self._held, strict=True):
            gate_up, down = (operand.load(arrays, dtype) for operand in pair)
            by_formats[gate_up.format, down.format].append((index, gate_up, down))
        self.banks = [
            Bank(indices, _stack(gate_ups, arrays, dtype), _stack(downs, arrays, dtype))
            for indices, gate_ups, downs in (
                zip(*rows, strict=True) for rows in by_formats.values()
            )
        ]

    def _router_of(self, names: ExpertNames) -> str:
        return f"{self._scope.prefix}{names.router}.weight"

    def _evidence(self, names: ExpertNames, source: Tensors) -> tuple[bool, bool]:
        """If a part is missing, the rest still decides under which name it is reported."""
        down = self._operand(names, 0, source, is_down=True)
        return any(map(source.has, down.expected())), source.has(self._router_of(names))

    def _operand(
        self, names: ExpertNames, expert: int, source: Tensors, *, is_down: bool
    ) -> _Operand:
        scope = self._scope / names.experts
        matrices = names.matrices[-1:] if is_down else names.matrices[:-1]
        rows, columns = (self._hidden, self._inner) if is_down else (self._inner, self._hidden)
        if len(names.matrices) == 3:
            scope /= str(expert)
            regions = [Region(scope.prefix + name, rows, columns) for name in matrices]
            scheme, *others = (scope.scheme(name, "projection") for name in matrices)
            if any(other != scheme for other in others):
                raise _cannot_join(regions)
            return _Operand(scheme or UNQUANTIZED, regions, source)

        (stack,) = matrices
        view = StackSlice(source, scope.prefix + stack, self._experts.whole, expert)
        region = Region(view.module, rows if is_down else Share.all(2 * rows.size), columns)
        scheme = scope.scheme(stack.removesuffix(".weight"), "projection") or UNQUANTIZED
        # A stack is no `nn.Linear`, so most quantizers pass over it without saying so.
        codes_and_scales = scheme.expected(region, view).keys() - {"weight"}
        if codes_and_scales and not any(view.has(f"{view.module}.{x}") for x in codes_and_scales):
            scheme = UNQUANTIZED
        return _Operand(scheme, [region], view)


def _read_stack(operands: Sequence[_Operand], arrays: Arrays, dtype: str) -> Matrix:
    stack = arrays.zeros((len(operands), *operands[0].shape), dtype)
    for operand, matrix in zip(operands, stack, strict=True):
        read_floats(operand.regions, operand.tensors, arrays, matrix)
    return Matrix(stack, None)


def _stack(matrices: Sequence[Matrix], arrays: Arrays, dtype: str) -> Matrix:
    first, format, _ = matrices[0]
    stack = arrays.zeros((len(matrices), *first.shape), "uint8" if format else dtype)
    for index, matrix in enumerate(matrices):
        stack[index] = matrix.array
    return matrices[0]._replace(array=stack)
