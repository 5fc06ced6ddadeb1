"""Products with a weight. Their users know neither its format nor which operator reads it."""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from infini import ops
from infini.ops.runner.blocks.scope import Scope
from infini.ops.runner.blocks.step import Buffers
from infini.ops.runner.blocks.weights import QuantizedWeight, Weight
from infini.ops.runner.devices.arrays import Array
from infini.ops.runner.devices.ranks import Share
from infini.ops.runner.quantization import Matrix, Region, Role, in_floats


class _Product(NamedTuple):
    matrix: Matrix
    bias: Array | None
    outputs: slice

    def run(self, input: Array, out: Array, activation: str = "") -> None:
        (weight, format, quantize_input), bias, _ = self
        if format is not None:
            ops.quantized_linear(input, weight, bias, None, format, quantize_input, activation, out)
        elif activation:
            ops.linear_silu_and_mul(input, weight, bias, out)
        else:
            ops.linear(input, weight, bias, out)

    def can_fuse(self, activation: str) -> bool:
        return activation == "silu" or self.matrix.format is not None


class Linear:
    """The checkpoint's projections named in `outputs`, joined so that they are one product, or
    one for each run of the same format. A projection may have several shares of its rows.

    A rank that holds a part of `inputs` gets partial sums, which the caller adds over the ranks.
    With `as_floats`, a quantized weight is decoded as it loads.
    """

    def __init__(
        self,
        scope: Scope,
        inputs: Share,
        outputs: Mapping[str, Share | Sequence[Share]],
        *,
        bias: bool = False,
        role: Role = "projection",
        as_floats: bool = False,
    ) -> None:
        parts = [
            (name, rows)
            for name, shares in outputs.items()
            for rows in ([shares] if isinstance(shares, Share) else shares)
        ]
        self._weights: list[Weight | QuantizedWeight] = []
        for stored, run in itertools.groupby(parts, lambda part: scope.scheme(part[0], role)):
            if (scheme := in_floats(stored) if as_floats else stored) is None:
                pieces = [scope.piece(f"{name}.weight", rows, inputs) for name, rows in run]
                self._weights.append(scope.weights.declare(pieces))
            else:
                regions = [Region(scope.prefix + name, rows, inputs) for name, rows in run]
                self._weights.append(scope.weights.declare_quantized(scheme, regions))
        self._bias = None
        if bias:
            pieces = [scope.piece(f"{name}.bias", rows) for name, rows in parts]
            if 0 in inputs.held:  # Only one of the partial sums may have the bias.
                self._bias = scope.weights.declare(pieces)
            else:
                scope.weights.leave_to_another_rank(pieces)

    @property
    def weight(self) -> Weight | QuantizedWeight:
        """The weight, if there is one projection."""
        (weight,) = self._weights
        return weight

    def forward(self, input: Array, out: Array) -> None:
        products = self._products
        for product in products:
            product.run(input, out if len(products) == 1 else out[:, product.outputs])

    def forward_gated(self, input: Array, out: Array, buffers: Buffers, activation: str) -> None:
        """`activation(first half) * second half` of the outputs."""
        first, *others = self._products
        if not others and first.can_fuse(activation):
            first.run(input, out, activation)
        else:
            halves = buffers.shared(Buffers.new, 2 * out.shape[1])
            self.forward(input, halves)
            ops.act_and_mul(halves, activation, [], out)

    @cached_property
    def _products(self) -> list[_Product]:
        products, first = [], 0
        for weight in self._weights:
            for matrix in weight.matrices:
                outputs = slice(first, first + len(matrix.array))
                bias = None if self._bias is None else self._bias.array[outputs]
                products.append(_Product(matrix, bias, outputs))
                first = outputs.stop
        return products
