"""A layer's router and experts, from any of the ways in which checkpoints store them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from infini.ops.runner.blocks.scope import Scope
from infini.ops.runner.checkpoint import Expectations, Expected, StackSlice, Tensors
from infini.ops.runner.devices.arrays import Array, Arrays, Layout
from infini.ops.runner.devices.ranks import Share
from infini.ops.runner.errors import RunnerError
from infini.ops.runner.quantization import UNQUANTIZED, Matrix, Region, Scheme, read_floats

_MLP_MATRICES = "gate_proj", "up_proj", "down_proj"


class ExpertNames(NamedTuple):
    """Within a layer. `matrices` are the gate, up and down modules of each expert, or two stacks:
    gate and up as `[experts, 2 * width, hidden]`, and down as `[experts, hidden, width]`. A
    `transposed` stack of floats has its last two dimensions the other way round."""

    router: str
    experts: str
    matrices: tuple[str, ...]
    transposed: bool = False

    @staticmethod
    def of_transformers(router: str, experts: str) -> list[ExpertNames]:
        """Under the names of its modules: one for each matrix, or the stacks that it runs on."""
        layouts = _MLP_MATRICES, ("gate_up_proj", "down_proj")
        return [ExpertNames(router, experts, matrices) for matrices in layouts]


class SharedExpert(NamedTuple):
    """An MLP within a layer. Its result is weighed by the sigmoid of a `gate`, if there is one."""

    module: str
    width: int
    gate: str | None = None


class Bank(NamedTuple):
    """Experts of the same formats and width, stacked for one call."""

    experts: Sequence[int]
    gate_up: Matrix
    down: Matrix
    gate_up_bias: Array | None = None
    down_bias: Array | None = None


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


_Stacks: TypeAlias = tuple[Sequence[int], Matrix, Matrix]  # Experts, gate and up, and down.


def _cannot_join(regions: Sequence[Region]) -> RunnerError:
    gate, up = (region.module for region in regions)
    return RunnerError(f"{gate} and {up} must have one format and column order, as they are joined")


class ExpertWeights:
    """The checkpoint decides among `names`. Once it is loaded there is a `router`, always in
    floats, and one of `banks`, or more if the experts differ in their formats or widths.

    A `shared` expert comes after the `count` others, and its gate after their rows of the router.
    """

    router: Array
    banks: list[Bank]

    def __init__(
        self,
        scope: Scope,
        count: int,
        width: int,
        names: Sequence[ExpertNames],
        shared: SharedExpert | None,
        *,
        bias: bool,
    ) -> None:
        self._scope, self._count, self._width = scope, count, width
        self._names, self._shared, self._has_bias = names, shared, bias
        self._hidden = Share.all(scope.config.count("hidden_size"))
        self._share = scope.ranks.share(count + bool(shared))
        scope.weights.declare_experts(self)

    @property
    def quantized(self) -> list[Matrix]:
        if self._are_floats:
            return []
        return [matrix for bank in self.banks for matrix in (bank.gate_up, bank.down)]

    def find_in(self, source: Tensors) -> Expectations:
        names = max(self._names, key=lambda names: self._evidence(names, source))
        makers = [partial(self._routed, names, expert) for expert in range(self._count)]
        # The router's tensors, with their rows.
        self._routers = {self._router_of(names): self._count}
        self._biases = self._biases_of(names) if self._has_bias else []
        if self._shared:
            module, width, gate = self._shared
            makers.append(partial(self._of_modules, self._scope / module, _MLP_MATRICES, width))
            if gate:
                self._routers[f"{self._scope.prefix}{gate}.weight"] = 1
        experts = [(make(source, is_down=False), make(source, is_down=True)) for make in makers]
        self._held = experts[self._share.index]
        self._are_floats = all(each.scheme is UNQUANTIZED for pair in self._held for each in pair)

        shapes = {name: (rows, self._hidden.size) for name, rows in self._routers.items()}
        for stacks in self._biases:
            shapes |= {name: (self._count, width) for name, width in stacks.items()}
        expected: Expectations = {name: Expected(shape) for name, shape in shapes.items()}
        for gate_up, down in experts:
            expected |= gate_up.expected() | down.expected()
        return expected

    def least_bytes(self, dtype: str) -> int:
        return sum(operand.least_bytes(dtype) for pair in self._held for operand in pair)

    def load(self, source: Tensors, arrays: Arrays, dtype: str) -> None:
        self.router = arrays.zeros((sum(self._routers.values()), self._hidden.size), dtype)
        first = 0
        for name, rows in self._routers.items():
            source.read(name, (slice(None), slice(None)), arrays, self.router[first : first + rows])
            first += rows
        self.banks = [
            Bank(experts, gate_up, down, *self._read_biases(experts, source, arrays, dtype))
            for experts, gate_up, down in self._stacks(arrays, dtype)
        ]

    def _stacks(self, arrays: Arrays, dtype: str) -> Iterator[_Stacks]:
        """Floats are read straight into their stack. A format may depend on the values, so any
        other layer is packed before it is stacked."""
        banks = defaultdict(list)
        for expert, operands in zip(self._share.held, self._held, strict=True):
            packed = [] if self._are_floats else [each.load(arrays, dtype) for each in operands]
            kind = operands[0].shape, *(matrix.format for matrix in packed)
            banks[kind].append((expert, *(packed or operands)))
        stack = _read_stack if self._are_floats else _stack
        for rows in banks.values():
            experts, gate_ups, downs = zip(*rows, strict=True)
            yield experts, stack(gate_ups, arrays, dtype), stack(downs, arrays, dtype)

    def _read_biases(
        self, experts: Sequence[int], source: Tensors, arrays: Arrays, dtype: str
    ) -> Iterator[Array]:
        for stacks in self._biases:
            biases = arrays.zeros((len(experts), sum(stacks.values())), dtype)
            for row, expert in zip(biases, experts, strict=True):
                for name, out in zip(stacks, row.reshape(len(stacks), 1, -1), strict=True):
                    source.read(name, (slice(expert, expert + 1), slice(None)), arrays, out)
            yield biases

    def _biases_of(self, names: ExpertNames) -> list[dict[str, int]]:
        """For gate and up, and for down: the stacks that hold their biases, with their widths."""
        prefix = f"{self._scope.prefix}{names.experts}"
        *gate_up, down = (f"{prefix}.{matrix}_bias" for matrix in names.matrices)
        return [dict.fromkeys(gate_up, 2 * self._width // len(gate_up)), {down: self._hidden.size}]

    def _router_of(self, names: ExpertNames) -> str:
        return f"{self._scope.prefix}{names.router}.weight"

    def _evidence(self, names: ExpertNames, source: Tensors) -> tuple[bool, bool]:
        """If a part is missing, the rest still decides under which name it is reported."""
        down = self._routed(names, 0, source, is_down=True)
        return any(map(source.has, down.expected())), source.has(self._router_of(names))

    def _routed(
        self, names: ExpertNames, expert: int, source: Tensors, *, is_down: bool
    ) -> _Operand:
        scope = self._scope / names.experts
        if len(names.matrices) == 3:
            scope /= str(expert)
            return self._of_modules(scope, names.matrices, self._width, source, is_down=is_down)

        stack = names.matrices[is_down]
        view = StackSlice(source, scope.prefix + stack, self._count, expert)
        if is_down:
            region = Region(view.module, self._hidden, Share.all(self._width))
        else:
            region = Region(view.module, Share.all(2 * self._width), self._hidden)
        scheme = scope.scheme(stack.removesuffix(".weight"), "projection") or UNQUANTIZED
        # A stack is no `nn.Linear`, so most quantizers pass over it without saying so.
        codes_and_scales = scheme.expected(region, view).keys() - {"weight"}
        if any(view.has(f"{view.module}.{name}") for name in codes_and_scales):
            return _Operand(scheme, [region], view)
        view = replace(view, transposed=names.transposed)
        return _Operand(UNQUANTIZED if codes_and_scales else scheme, [region], view)

    def _of_modules(
        self, scope: Scope, matrices: Sequence[str], width: int, source: Tensors, *, is_down: bool
    ) -> _Operand:
        names, inner = matrices[2:] if is_down else matrices[:2], Share.all(width)
        rows, columns = (self._hidden, inner) if is_down else (inner, self._hidden)
        regions = [Region(scope.prefix + name, rows, columns) for name in names]
        scheme, *others = (scope.scheme(name, "projection") for name in names)
        if any(other != scheme for other in others):
            raise _cannot_join(regions)
        return _Operand(scheme or UNQUANTIZED, regions, source)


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
